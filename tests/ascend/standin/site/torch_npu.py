"""Not Huawei's package: the tests' stand-in for it, which tests/ascend/standin/README.md describes."""

from tests.ascend.standin.package import install

install(__name__)
