"""LoRA on our own experts, against the float64 loop with the change added to the weights."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_kernels import ClampedSwiGLU, permute, unpermute
from moe_kernels.modules import GroupedExpertFFN, MoELayer, TopKRouter, lora, update_balance
from tests.cases import poison_free_memory
from tests.oracle import TOLERANCE, assert_close, expert_loop
from tests.test_pytorch_flops import flops


def attach_trained(model, rank=3, **options):
    lora.attach(model, rank, **options)
    for name, parameter in model.named_parameters():
        if name.endswith(("lora_up.b", "lora_down.b")):
            nn.init.normal_(parameter, std=0.2)
    return model


def two_layers(device="cpu", ffn_size=12):
    return nn.Sequential(*(MoELayer(16, ffn_size, 4, 2, device=device) for _ in range(2)))


def routed(device, dtype=torch.float32, tokens=11, hidden=16):
    """Expert 1 is idle, and some slots have no expert."""
    ids = torch.tensor([-1, 0, 2, 3, 4], device=device)[torch.randint(5, (tokens, 2))]
    x, weights = torch.randn(tokens, hidden, device=device, dtype=dtype), torch.rand(tokens, 2, device=device)
    return x.requires_grad_(), ids, weights.requires_grad_()


def merged_loop(experts, x, ids, weights):
    gate_up, down = (
        weight.double() + adapter.alpha / adapter.rank * adapter.b.double() @ adapter.a.double()
        for weight, adapter in [
            (experts.gate_up_proj, experts.lora_up),
            (experts.down_proj, experts.lora_down),
        ]
    )
    biases = {"gate_up_bias": experts.gate_up_proj_bias, "down_bias": experts.down_proj_bias}
    return expert_loop(x, gate_up, down, ids, weights, activation=experts.activation, **biases)


def check_against_loop(experts, x, ids, weights, tolerance=1e-5, forward=None, trained=4):
    leaves = [x, weights, *(p for p in experts.parameters() if p.requires_grad)]
    assert len(leaves) == 2 + trained
    d_out = torch.randn_like(x)
    got, want = (
        [out, *torch.autograd.grad(out, leaves, d_out.to(out.dtype))]
        for out in (
            (experts if forward is None else forward)(x, ids, weights),
            merged_loop(experts, x, ids, weights),
        )
    )
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, tolerance)
    assert not any(grad[1].any() for grad in got[3:])


def test_matches_the_loop(backend, device):
    experts = attach_trained(GroupedExpertFFN(16, 12, 4, device=device), alpha=5)
    check_against_loop(experts, *routed(device))


@pytest.mark.parametrize("tokens", [0, 11])
@pytest.mark.parametrize(
    "options",
    [{"activation": "relu2"}, {"activation": ClampedSwiGLU(limit=0.5), "bias": True}, {"low_memory": True}],
)
def test_options_of_the_experts_hold(options, tokens, device):
    experts = GroupedExpertFFN(16, 12, 4, device=device, **options)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.3)
    check_against_loop(attach_trained(experts), *routed(device, tokens=tokens))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rank", [1, 16])
@pytest.mark.gpu
def test_matches_the_loop_over_many_tiles(rank, dtype, device):
    experts = GroupedExpertFFN(320, 288, 4, bias=True, device=device, dtype=dtype)
    nn.init.normal_(experts.down_proj_bias)
    arguments = routed(device, dtype, tokens=1001, hidden=320)
    poison_free_memory(device)
    check_against_loop(attach_trained(experts, rank), *arguments, tolerance=2 * TOLERANCE[dtype])


def test_a_weight_that_is_unfrozen_again_gets_its_gradient(device):
    experts, arguments = attach_trained(GroupedExpertFFN(16, 12, 4, device=device)), routed(device)
    experts.down_proj.requires_grad_()
    check_against_loop(experts, *arguments, trained=5)


def test_flops_are_those_of_the_separate_matmuls(device):
    experts, (x, ids, weights) = attach_trained(GroupedExpertFFN(16, 12, 4, device=device)), routed(device)
    for tokens in (x, x.detach()):
        separate = flops(lambda tokens=tokens: experts.on_sorted(*sorted_rows(tokens, ids)))
        assert flops(lambda tokens=tokens: experts(tokens, ids, weights)) == separate


def sorted_rows(x, ids):
    rows, plan = permute(x, ids, 4)
    return rows, plan.group_ends


def test_on_sorted_uses_the_adapters(device):
    experts = attach_trained(GroupedExpertFFN(16, 12, 4, device=device))

    def in_steps(x, ids, weights):
        rows, plan = permute(x, ids, 4)
        return unpermute(experts.on_sorted(rows, plan.group_ends), plan, weights)

    check_against_loop(experts, *routed(device), forward=in_steps)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_bfloat16_matmuls(autocast, device):
    dtype = torch.float32 if autocast else torch.bfloat16
    experts = attach_trained(GroupedExpertFFN(16, 12, 4, device=device, dtype=dtype), rank=8)
    assert experts.lora_up.a.dtype == torch.float32
    forward = torch.autocast(device.type, torch.bfloat16, enabled=autocast)(experts.forward)
    assert forward(*routed(device, dtype)).dtype == torch.bfloat16
    check_against_loop(experts, *routed(device, dtype), tolerance=2e-2, forward=forward)


@pytest.mark.parametrize("low_memory", [False, True])
def test_compiles_to_one_graph(low_memory, device):
    experts = attach_trained(GroupedExpertFFN(16, 12, 4, device=device, low_memory=low_memory))
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    check_against_loop(experts, *routed(device), forward=compiled)


def test_nothing_of_a_weights_size_is_built(device):
    experts = attach_trained(GroupedExpertFFN(32, 40, 4, device=device))
    stored, sizes = {p.data_ptr() for p in experts.parameters()}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            sizes.extend(
                t.numel() for t in tree_leaves(out) if torch.is_tensor(t) and t.data_ptr() not in stored
            )
            return out

    with Watch():
        experts(*routed(device, hidden=32)).sum().backward()
        lora.merge(experts)
    assert 0 < max(sizes) < experts.down_proj.numel()


@pytest.mark.parametrize("freeze_rest", [True, False])
def test_attach_changes_no_result_and_freezes(freeze_rest, device):
    model, x = two_layers(device), torch.randn(9, 16, device=device)
    before, names = model(x), set(model.state_dict())
    lora.attach(model, 2, freeze_rest=freeze_rest)
    assert_close(model(x), before)
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    assert set(model.state_dict()) == names | trained
    assert trained & names == (set() if freeze_rest else {"0.router.weight", "1.router.weight"})


def test_merge_keeps_the_result_and_leaves_a_plain_model(device):
    model, x = attach_trained(two_layers(device), alpha=7), torch.randn(9, 16, device=device)
    adapted, weight = model(x), model[0].experts.down_proj
    with torch.autocast(device.type):
        lora.merge(model)
    assert_close(model(x), adapted)
    assert model[0].experts.down_proj is weight
    assert repr(model) == repr(two_layers())


def test_copies_keep_their_own_adapters():
    model, x = attach_trained(two_layers()), torch.randn(9, 16)
    want, copies = model(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    nn.init.zeros_(model[0].experts.lora_up.b)
    assert all(torch.equal(other(x), want) for other in copies)


@pytest.mark.parametrize("attached", [False, True])
def test_save_and_load(attached, tmp_path, device):
    base, x, path = two_layers(device), torch.randn(9, 16, device=device), tmp_path / "new" / "adapters.pt"
    model = attach_trained(copy.deepcopy(base), alpha=7)
    lora.save(model, path)
    if attached:
        lora.attach(base, 3)
    held = set(base.parameters())
    lora.load(base, path)
    assert torch.equal(base(x), model(x))
    assert held <= set(base.parameters())  # an optimizer may hold them
    assert list(path.parent.iterdir()) == [path]


def test_wrappers_leave_no_trace_in_the_file(tmp_path):
    def wrapped(model):
        return torch.compile(nn.Sequential(*map(checkpoint_wrapper, model)), backend="eager")

    trained, path, x = two_layers(), tmp_path / "adapters.pt", torch.randn(5, 16)
    plain, other = copy.deepcopy(trained), copy.deepcopy(trained)
    experts = attach_trained(trained)[0].experts
    experts.lora_up = checkpoint_wrapper(experts.lora_up)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        lora.save(nn.parallel.DistributedDataParallel(wrapped(trained)), path)
    finally:
        torch.distributed.destroy_process_group()
    lora.load(plain, path)
    lora.load(wrapped(other), path)
    assert torch.equal(plain(x), trained(x)) and torch.equal(other(x), trained(x))


def test_the_file_holds_version_1_and_only_the_adapters(tmp_path):
    lora.save(attach_trained(MoELayer(16, 12, 4, 2), alpha=6), tmp_path / "a.pt")
    content = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: list(t.shape), torch.load(tmp_path / "a.pt")
    )
    assert content == {
        "format": "moe_kernels.lora",
        "version": 1,
        "adapters": {
            "experts.lora_up": {"a": [4, 3, 16], "b": [4, 24, 3], "alpha": 6.0},
            "experts.lora_down": {"a": [4, 3, 12], "b": [4, 16, 3], "alpha": 6.0},
        },
    }


@pytest.mark.parametrize("failing", ["torch.save", "os.fsync"])
def test_a_failed_save_leaves_the_last_file(failing, tmp_path, monkeypatch):
    model, path = attach_trained(two_layers()), tmp_path / "a.pt"
    lora.save(model, path)
    before = path.read_bytes()

    def full_disk(content, target=None):
        if target is not None:
            target.write_bytes(b"half")
        raise OSError("no space")

    monkeypatch.setattr(failing, full_disk)
    with pytest.raises(OSError, match="no space"):
        lora.save(model, path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [before]


def test_adapters_whose_memory_fsdp_has_freed_are_not_read(tmp_path):
    model = attach_trained(two_layers())
    model[1].experts.lora_down.b.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"1\.experts\.lora_down has been flattened"):
        lora.save(model, tmp_path / "a.pt")


def assert_refused(model, error, match, call):
    def state():
        return repr(model), [(p.requires_grad, p.detach().nan_to_num().tolist()) for p in model.parameters()]

    before = state()
    with pytest.raises(error, match=match):
        call()
    assert state() == before


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: two_layers()[:1], "only the file has a place for 1.experts"),
        (lambda: two_layers().append(MoELayer(16, 12, 4, 2)), "only the model has a place for 2.experts"),
        (lambda: two_layers()[:1].append(MoELayer(16, 8, 4, 2)), r"1.experts.lora_up fits .* \[4, 24, 16\]"),
        (lambda: attach_trained(two_layers(), rank=2), "has rank 3"),
    ],
)
def test_adapters_of_another_model_are_refused(make, match, tmp_path):
    lora.save(attach_trained(two_layers()), tmp_path / "a.pt")
    model = make()
    assert_refused(model, ValueError, match, lambda: lora.load(model, tmp_path / "a.pt"))


@pytest.mark.parametrize(
    ("spoil", "match"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_text("hello"), "damaged"),
        (lambda path: torch.save(two_layers().state_dict(), path), "not written by lora.save"),
        (lambda path: torch.save(two_layers(), path), "not written by lora.save"),
        (lambda path: torch.save(torch.load(path) | {"version": 3}, path), "version 3"),
        (lambda path: torch.save(torch.load(path) | {"adapters": {"x": {"a": 1}}}, path), "damaged"),
    ],
)
def test_a_bad_file_is_refused(spoil, match, tmp_path):
    lora.save(attach_trained(two_layers()), tmp_path / "a.pt")
    spoil(tmp_path / "a.pt")
    model = two_layers()
    assert_refused(model, ValueError, match, lambda: lora.load(model, tmp_path / "a.pt"))


def test_bad_calls_change_nothing():
    model, dense = two_layers(), nn.Linear(2, 2)
    assert_refused(model, ValueError, "rank", lambda: lora.attach(model, 0))
    assert_refused(model, TypeError, "rank", lambda: lora.attach(model, 2.0))
    assert_refused(model, ValueError, "alpha", lambda: lora.attach(model, 2, alpha=float("nan")))
    assert_refused(model, TypeError, "dtype", lambda: lora.attach(model, 2, dtype=torch.int8))
    assert_refused(model, TypeError, "nn.Module", lambda: lora.attach(model.state_dict(), 2))
    assert_refused(model, ValueError, "no adapters", lambda: lora.merge(model))
    assert_refused(dense, ValueError, "no GroupedExpertFFN", lambda: lora.attach(dense, 2))
    attach_trained(model)
    assert_refused(model, ValueError, "already", lambda: lora.attach(model, 2))
    model[1].experts.down_proj = model[0].experts.down_proj
    assert_refused(model, ValueError, "tied", lambda: lora.merge(model))
    model[1].experts.lora_up.b.data[0, 0, 0] = torch.nan
    assert_refused(model, ValueError, "1.experts.lora_up holds NaN", lambda: lora.merge(model))


def test_the_file_holds_the_bias_and_weights_that_training_moved(tmp_path):
    start, x = MoELayer(16, 12, 4, 2, router=TopKRouter(16, 4, 2, bias_step=0.05)), torch.randn(64, 16)
    model = copy.deepcopy(start)
    lora.attach(model, 2, freeze_rest=False)
    for _ in range(3):
        model(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        update_balance(model)
    lora.save(model, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt")["state"].keys() == {"router.weight", "router.selection_bias"}
    lora.load(start, tmp_path / "a.pt")
    assert start.router.selection_bias.any() and torch.equal(start(x), model(x))


def as_4_bits(experts):
    pytest.importorskip("bitsandbytes.nn.parametrize").replace_parameter_4bit(experts, "down_proj")


@pytest.mark.parametrize(
    "compute",
    [
        as_4_bits,
        lambda experts: parametrize.register_parametrization(experts, "down_proj", nn.Tanh()),
        lambda experts: prune.l1_unstructured(experts, "down_proj", 0.5),
    ],
)
def test_a_weight_that_is_computed_anew_takes_no_merge(compute):
    model = two_layers()
    compute(model[1].experts)
    attach_trained(model)
    assert_refused(model, ValueError, "would not last", lambda: lora.merge(model))


def test_adapters_that_ddp_would_not_reduce_are_refused():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(two_layers())
        assert_refused(model, ValueError, "attach before", lambda: lora.attach(model.module, 2))
    finally:
        torch.distributed.destroy_process_group()
