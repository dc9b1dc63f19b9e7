"""Not Huawei's package: the tests' stand-in for it, which tests/support/standin/README.md describes."""

from tests.support.standin.package import install

install(__name__)
