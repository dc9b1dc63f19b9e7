"""Each way in which capture fails, planted in an engine on the simulated accelerator."""

import gc

import pytest
import torch
from torch import nn

from jumar import GraphError
from jumar.layers import PagedAttention
from jumar.models.qwen3 import Qwen3ForCausalLM
from tests.support.sim import device
from tests.support.sim.backend import SimOperators
from tests.support.sim.driver import driver
from tests.support.sim.planted import (
    Function,
    count_experts,
    in_each_layer,
    site_of,
    with_function,
    with_module,
)

# Two sizes keep a start short. Both are padded by some batch of the prompts.
FEW = {"cudagraph_capture_sizes": [4, 16]}
PLANTED = in_each_layer("mlp.planted")


@pytest.fixture
def run(on_sim, right_answers):
    """Whatever was planted, the answers must be right."""

    def run(model=None, compilation_config=FEW, **arguments):
        outcome = on_sim(model, compilation_config=compilation_config, **arguments)
        assert outcome.answers == right_answers
        return outcome

    return run


def assert_replayed(outcome, mode="FULL", pieces=(), lost=()):
    report = outcome.report
    assert (report["mode"], report["pieces"]) == (mode, sorted(pieces))
    assert [fallback["lost"] for fallback in report["fallbacks"]] == list(lost)
    assert report["verified"] and report["steps"]["replayed"]
    assert bool(report["steps"]["eager"]) == (mode == "FULL_DECODE_ONLY")


def assert_eager(outcome, because):
    report = outcome.report
    assert (report["mode"], report["verified"], report["steps"]["replayed"]) == ("NONE", False, 0)
    assert because in report["fallbacks"][0]["reason"]
    (warning,) = outcome.warnings
    assert because in warning


def sites(outcome):
    return {(hazard["file"], hazard["line"]) for hazard in outcome.report["hazards"]}


def with_operators(operators):
    """Qwen3 on a back end whose operators are this subclass of the device's."""

    class Planted(Qwen3ForCausalLM):
        def __init__(self, config, context):
            context.ops.__class__ = operators
            super().__init__(config, context)

    return Planted


def test_a_sound_model_replays_every_default_size_without_a_word(run):
    outcome = run(compilation_config=None)
    assert_replayed(outcome)
    assert (outcome.report["sizes"], outcome.report["hazards"], outcome.warnings) == (
        [1, 2, 4, 8, 16],
        [],
        [],
    )


# Host reads, shapes that depend on data, and copies from the host


def branch_on_a_value(x):
    return x if x[0].sum() < 1e9 else -x


def copy_a_constant(x):
    return x * torch.tensor([1.0], device=x.device)


@pytest.mark.parametrize(
    ("function", "kind", "text"),
    [
        (branch_on_a_value, "host_read", "sum()"),
        (count_experts, "data_dependent_shape", "bincount"),
        (copy_a_constant, "host_to_device_copy", "torch.tensor"),
    ],
)
def test_a_hazard_in_a_model_is_named_and_runs_as_a_piece(run, function, kind, text):
    outcome = run(with_function(function))
    assert_replayed(outcome, pieces=PLANTED)
    assert {hazard["kind"] for hazard in outcome.report["hazards"]} == {kind}
    assert sites(outcome) == {site_of(function, text)}
    (warning,) = outcome.warnings
    assert "{}:{}".format(*site_of(function, text)) in warning


class CountingOperators(SimOperators):
    def silu_mul(self, x):
        torch.bincount(x.argmax(-1))
        return super().silu_mul(x)

    def take_rows(self, x, index):
        return super().take_rows(x, index + 0 * len(torch.bincount(index)))


def test_a_hazard_in_a_back_ends_operator_is_named_and_runs_as_a_piece(run):
    outcome = run(with_operators(CountingOperators))
    assert_replayed(outcome, pieces=["<logits>", *in_each_layer("mlp")])
    operators = CountingOperators.silu_mul, CountingOperators.take_rows
    assert sites(outcome) == {site_of(operator, "bincount") for operator in operators}
    assert all("scatter_add_" in hazard["advice"] for hazard in outcome.report["hazards"])


class Routed(nn.Module):
    """Its submodule's result must not cross into a graph."""

    def __init__(self, inner, from_size=0):
        super().__init__()
        self.inner, self.from_size = Function(inner), from_size

    def forward(self, x):
        return x + 0 * torch.as_tensor(self.inner(x)).sum() if len(x) >= self.from_size else x


@pytest.mark.parametrize("inner", [lambda x: x[x > 0], lambda x: x[0, 0].item()], ids=["shape", "number"])
def test_a_piece_is_widened_until_only_fixed_shapes_cross(run, inner):
    assert_replayed(run(with_module(lambda: Routed(inner))), pieces=PLANTED)


def test_a_piece_whose_shape_the_audit_cannot_follow_is_widened_in_verification(run):
    model = with_module(lambda: Routed(lambda x: x.new_zeros(int((x[0] > 0).sum()))))
    assert_replayed(run(model), pieces=PLANTED)


def test_a_hazard_behind_a_size_dependent_branch_never_reaches_the_device(run, tmp_path):
    journal = tmp_path / "journal"
    # There are only streams enough if the abandoned attempt gives its own back.
    settings = {"journal": str(journal), "streams": 6, "declares_streams": False}
    outcome = run(with_module(lambda: Routed(lambda x: x[x > 0], from_size=16)), device=settings)
    assert_replayed(outcome, pieces=PLANTED)
    assert [hazard["module"] for hazard in outcome.report["hazards"]] == in_each_layer("mlp.planted.inner")
    assert journal.read_text().split()[1::2] == ["opened"]


def test_a_hazard_that_only_the_whole_model_encloses_leaves_no_graphs(run):
    class Checked(Qwen3ForCausalLM):
        def forward(self, embeddings, batch):
            assert int(batch.positions[0]) >= 0
            return super().forward(embeddings, batch)

    outcome = run(Checked)
    assert_eager(outcome, "encloses the hazards")
    assert f"{__file__}:{site_of(Checked.forward, 'assert')[1]}" in outcome.warnings[0]


@pytest.mark.parametrize(("operator", "module"), [("silu_mul", "mlp"), ("attention", "self_attn.attn")])
def test_a_host_read_inside_a_vendor_kernel_costs_one_restart_and_no_mode(run, tmp_path, operator, module):
    journal = tmp_path / "journal"
    outcome = run(device={"hidden_read": operator, "journal": str(journal)})
    assert_replayed(outcome, pieces=in_each_layer(module))
    assert sites(outcome) == {site_of(getattr(SimOperators, operator), "synchronize")}
    assert journal.read_text().split()[1::2] == ["opened", "NotCapturable", "opened"]


def test_a_model_that_cannot_be_audited_starts_eagerly(run):
    def shy(x):
        if torch._C._len_torch_dispatch_stack():
            raise NotImplementedError("no dispatch modes here")
        return x

    assert_eager(run(with_function(shy)), "no dispatch modes here")


def test_a_model_that_cannot_run_does_not_start(on_sim):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        on_sim(with_function(lambda x: 1 / 0))


# Python values that a graph would freeze


def test_declared_host_lengths_are_refreshed_before_each_replay(run):
    outcome = run(device={"host_lengths": "refreshed"})
    assert_replayed(outcome)
    assert not outcome.report["hazards"]


def test_runs_that_feed_a_piece_are_refreshed_during_capture_too(run):
    settings = {"attention": "decode", "host_lengths": "refreshed"}
    assert_replayed(run(with_function(count_experts), device=settings), "FULL_AND_PIECEWISE", PLANTED)


def test_undeclared_host_lengths_make_attention_a_piece(run):
    outcome = run(device={"host_lengths": "undeclared"})
    assert_replayed(outcome, pieces=in_each_layer("self_attn.attn"))
    assert {hazard["kind"] for hazard in outcome.report["hazards"]} == {"host_value"}


def test_lengths_that_the_audit_cannot_see_fail_verification(run):
    outcome = run(device={"host_lengths": "hidden"})
    assert_replayed(outcome, "PIECEWISE", lost=["FULL", "FULL_AND_PIECEWISE"])
    (warning,) = outcome.warnings
    assert "failed verification" in warning


def test_without_verification_those_lengths_give_wrong_answers(on_sim, right_answers):
    outcome = on_sim(device={"host_lengths": "hidden"}, compilation_config=FEW, verify_graphs=False)
    assert (outcome.report["mode"], outcome.report["verified"]) == ("FULL", False)
    assert outcome.answers != right_answers


def test_a_number_that_a_piece_leaves_for_captured_code_fails_verification(run):
    class Counter(nn.Module):
        def forward(self, batch):
            self.rows = sum(batch.host.query_lengths)

    class Stale(Qwen3ForCausalLM):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.counter = Counter()

        def forward(self, embeddings, batch):
            self.counter(batch)
            hidden = super().forward(embeddings, batch).clone()
            hidden[self.counter.rows :].zero_()
            return hidden

    assert_eager(run(Stale), "failed verification")


@pytest.mark.parametrize("sizes", [[1], [4, 16]], ids=str)
def test_a_replay_that_samples_greedily_fails_verification(run, sizes):
    """On a device whose logits may round otherwise in a replay, so that eager tokens prove nothing."""
    device, config = {"greedy_replays": True, "tolerance": 2**-5}, {"cudagraph_capture_sizes": sizes}
    assert_eager(run(device=device, compilation_config=config), "sampled tokens")


# Tensors that move


def replace_matrix(model):
    layer = model.model.layers[1].mlp.down_proj
    layer.weight = layer.weight._replace(data=layer.weight.data.clone())


def move_storage(model):
    weight = model.model.norm.norm.weight
    weight.data = weight.clone()


@pytest.mark.parametrize(
    ("meddle", "name"),
    [(replace_matrix, "model.layers.1.mlp.down_proj.weight"), (move_storage, "model.norm")],
)
def test_a_weight_moved_after_start_up_is_named_before_any_replay(run, meddle, name):
    assert_eager(run(meddle=meddle), name)


def test_a_moved_weight_is_an_error_if_falling_back_is(run):
    with pytest.raises(GraphError, match=r"down_proj\.weight is no longer where"):
        run(meddle=replace_matrix, graph_fallback="error")


class PerSizeTable(nn.Module):
    ones = ()

    def forward(self, x):
        if len(self.ones) != len(x):
            self.ones = torch.ones_like(x)
        return x * self.ones


def test_a_table_that_is_remade_for_each_size_stays_valid_for_each_graph(run):
    assert_replayed(run(with_module(PerSizeTable)))


# Padding


class RunningScale(nn.Module):
    """One NaN spoils it for good."""

    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.ones(()), persistent=False)

    def forward(self, x):
        self.largest.copy_(torch.maximum(self.largest, x.abs().amax()))
        return x / self.largest * self.largest


def test_padding_that_reaches_real_rows_is_caught_and_leaves_no_trace(run):
    assert_eager(run(with_module(RunningScale)), "NaN where eager execution has none")


@pytest.mark.parametrize("wrong", [lambda s, n: s.clamp(min=0), lambda s, n: s % n], ids=["first", "last"])
def test_padding_that_writes_to_a_real_slot_is_caught(run, wrong):
    class Stray(SimOperators):
        def rotate_and_cache(self, *arguments):
            *rest, cache, batch = arguments
            slots = wrong(batch.slots, cache.num_blocks * cache.block_size)
            return super().rotate_and_cache(*rest, cache, type(batch)(**vars(batch) | {"slots": slots}))

    assert_eager(run(with_operators(Stray)), "slots of the KV cache that are not its rows'")


def test_a_free_block_that_reaches_real_rows_is_caught_and_the_cache_is_cleared(run):
    class Nosy(PagedAttention):
        def forward(self, *inputs):
            return super().forward(*inputs) + 0 * self.cache.data[0].sum()

    class Planted(Qwen3ForCausalLM):
        def build_attention(self, index):
            attention = super().build_attention(index)
            attention.attn.__class__ = Nosy
            return attention

    assert_eager(run(Planted), "a free block may reach real rows")


# The wrong graph for a batch, or none


@pytest.mark.parametrize(
    ("attention", "asked", "mode"),
    [
        ("decode", None, "FULL_AND_PIECEWISE"),
        ("decode", "FULL_DECODE_ONLY", "FULL_DECODE_ONLY"),
        ("none", None, "PIECEWISE"),
    ],
)
def test_each_batch_gets_a_graph_whose_attention_can_serve_it(run, attention, asked, mode):
    outcome = run(device={"attention": attention}, compilation_config=FEW | {"cudagraph_mode": asked})
    assert_replayed(outcome, mode)
    assert not outcome.warnings


def test_one_token_prompts_and_chunks_replay_as_decodes(run):
    config = {"cudagraph_mode": "FULL_DECODE_ONLY"}
    outcome = run(device={"attention": "decode"}, compilation_config=config, max_num_batched_tokens=1)
    assert outcome.report["steps"]["eager"] == 0


def test_batches_without_a_graph_are_announced_and_counted(run):
    outcome = run(compilation_config={"cudagraph_capture_sizes": [2]})
    assert outcome.report["steps"]["eager"] and outcome.report["steps"]["replayed"]
    (warning,) = outcome.warnings
    assert "more than 2 tokens have no graph" in warning


# Streams


def test_sizes_are_thinned_to_a_declared_budget(run):
    outcome = run(device={"attention": "none", "streams": 7}, compilation_config=None)
    assert_replayed(outcome, "PIECEWISE")
    assert outcome.report["sizes"] == [8, 16]


def test_an_undeclared_budget_is_learned(run):
    outcome = run(device={"streams": 4, "declares_streams": False}, compilation_config=None)
    assert_replayed(outcome, lost=["some of the 5 capture sizes"])
    assert outcome.report["sizes"] == [1, 8, 16]
    (warning,) = outcome.warnings
    assert all(part in warning for part in ("5 capture sizes", "streams are taken", "List fewer"))


def test_too_few_streams_for_pieces_leave_the_decode_graphs(run):
    outcome = run(device={"attention": "decode", "streams": 2, "declares_streams": False})
    assert outcome.report["mode"] == "FULL_DECODE_ONLY"


def test_stepping_down_is_an_error_on_request(run):
    with pytest.raises(GraphError, match=r"graph_fallback is 'error'.*streams are taken"):
        run(device={"streams": 1, "declares_streams": False}, graph_fallback="error")


# Races, and foreign activity


def test_steps_do_not_race_with_late_replays(run):
    assert_replayed(run(device={"asynchronous": True, "host_lengths": "refreshed"}))


class Staged(nn.Module):
    """The device would capture this copy, and each replay would find the host's buffer already zeroed."""

    def forward(self, x):
        host = device.pin(torch.ones(1))
        one = x.new_empty(1).copy_(host, non_blocking=True)
        result = x * one
        host.zero_()
        return result


def test_a_copy_that_would_race_with_replay_stays_outside_the_graphs(run):
    assert_replayed(run(with_module(Staged), device={"asynchronous": True}), pieces=PLANTED)


class Kernel:
    """Garbage that only the collector frees, and that waits for the device as it goes."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        driver.synchronize()


def litter(x):
    Kernel()
    if gc.isenabled():
        gc.collect(0)  # as any allocation may
    return x


def test_no_finalizer_runs_during_capture(run):
    outcome = run(with_function(litter))
    assert_replayed(outcome)
    assert not outcome.report["hazards"]


# Modules outside the engine


def test_transformers_moe_block_is_captured_around_its_experts(device_process):
    def body():
        from transformers import Qwen3MoeConfig
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

        from jumar.graphs import capture

        sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 8, "num_experts_per_tok": 2}
        block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, experts_implementation="eager")).eval()
        torch.manual_seed(0)
        for parameter in block.requires_grad_(False).parameters():
            parameter.normal_(0, 0.3)
        first, *others = torch.randn(4, 1, 3, 16)
        expected = [block(x) for x in others]
        device.install()
        captured = capture(block.to(device.NAME), first.to(device.NAME))
        torch.testing.assert_close([captured(x.to(device.NAME)).cpu() for x in others], expected)
        return captured.report

    report = device_process.call(body)
    assert (report["mode"], report["pieces"], report["verified"]) == ("PIECEWISE", ["experts"], True)
    assert report["steps"] == {"replayed": 3, "eager": 0}
    assert all(hazard["file"].endswith("modeling_qwen3_moe.py") for hazard in report["hazards"])
