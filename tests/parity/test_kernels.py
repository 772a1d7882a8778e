"""The C kernels against PyTorch in float64, at every vector width."""

import math
import platform
import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from groupwise.backends.common.block_manager import PAGE, BlockManager
from groupwise.backends.common.packing import completion_segments
from groupwise.backends.common.scheduler import Row
from groupwise.backends.pytorch.kernels.cpu import library
from groupwise.backends.pytorch.kernels.cpu.convolution import convolve
from groupwise.backends.pytorch.kernels.cpu.decode import SpanAttention
from groupwise.backends.pytorch.kernels.cpu.delta import delta_tree
from groupwise.backends.pytorch.kernels.cpu.elementwise import (
    RmsNorm,
    Rotate,
    SwiGlu,
    softmax_slice,
)
from groupwise.backends.pytorch.kernels.cpu.library import Format
from groupwise.backends.pytorch.kernels.cpu.linear import DecodeLinear
from groupwise.backends.pytorch.kernels.cpu.matmul import CompiledMatmul, OneDnnMatmul
from groupwise.backends.pytorch.kernels.cpu.tree import tree_attention
from groupwise.backends.pytorch.kernels.operations import (
    DecodeStep,
    LinearWeights,
    Variant,
    tree_places,
)
from groupwise.backends.pytorch.kernels.operators import torch_matmul
from groupwise.backends.pytorch.kernels.paged_attention import SharedPagesAttention
from groupwise.backends.pytorch.model import fused_blocks
from groupwise.backends.sampler import Request
from groupwise.types import ModelInput, SamplingParams
from tests.helpers import tiny

pytestmark = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("cc"), reason="needs a compiler with OpenMP"
)
OTHERS = ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else []
OTHERS += ["-DLANES=16 -O1"]  # AVX-512's layout, on whatever vectors this CPU has.
few = settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(
    params=["-march=native", *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)]
)
def kernels(request, monkeypatch):
    built = (
        library.load()
        if request.param == "-march=native"
        else library.build(*request.param.split())
    )
    monkeypatch.setattr(library, "load", lambda: built)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def draw(*shape, scale=1.0):
    return scale * torch.randn(*shape)


def agree(kernel, reference, *inputs):
    """In value and in every input's gradient."""
    results = []
    for function, dtype in ((kernel, torch.float32), (reference, torch.float64)):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        flow = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        results.append([x.float() for x in (out, *torch.autograd.grad(out, leaves, flow))])
    torch.testing.assert_close(*results, atol=3e-5, rtol=1e-4)


def stored(weight, how):
    return weight if how == Format.FLOAT32 else weight.bfloat16()


def exact_product(x, weight, how):
    is_rounded = how in (Format.ROUNDED, Format.PAIRED)
    return (x.bfloat16() if is_rounded else x).double() @ weight.double()


def assert_product(found, expected, x, weight, how, atol=3e-5):
    """In int16, each element of both vectors is off by up to 2^-16 of the vector's length. That
    gives the product a standard deviation of 1.3e-5 times both lengths, and this allows six."""
    lengths = x.double().norm(dim=-1, keepdim=True) * weight.double().norm(dim=0)
    bound = atol + (8e-5 * lengths if how == Format.INT16 else 0)
    assert found.shape == expected.shape
    assert ((found.double() - expected).abs() <= bound).all()


def laid_out(matrix, layout):
    """The same numbers by rows, by columns, or with gaps in both directions."""
    if layout == "gaps":
        return matrix.repeat_interleave(2, 0).repeat_interleave(2, 1)[::2, ::2]
    return matrix if layout == "rows" else matrix.T.contiguous().T


LAYOUTS = st.sampled_from(["rows", "columns", "gaps"])


@pytest.mark.parametrize("how", Format)
@few
@given(
    rows=st.integers(1, 40),
    inner=st.sampled_from([1, 7, 32, 65, 289, 576, 1201, 2048]),
    columns=st.sampled_from([1, 16, 47, 96, 200, 433]),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    add=st.booleans(),
)
def test_matmul(kernels, how, rows, inner, columns, layouts, add):
    torch.manual_seed(0)
    a, b, out = draw(rows, inner), stored(draw(inner, columns, scale=0.1), how), draw(rows, columns)
    expected = exact_product(a, b, how) + add * out
    found = CompiledMatmul(how)(*map(laid_out, (a, b), layouts), out, add=add)
    assert found is out
    assert_product(found, expected, a, b, how)


@pytest.mark.parametrize("how", Format)
@few
@given(
    rows=st.integers(1, 40),
    inner=st.sampled_from([7, 65, 1024, 1201]),
    columns=st.sampled_from([1, 47, 433]),
    rank=st.sampled_from([1, 16, 40]),
    layouts=st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
)
def test_matmul_with_an_update(kernels, how, rows, inner, columns, rank, layouts):
    torch.manual_seed(0)
    a, b, out = draw(rows, inner), stored(draw(inner, columns, scale=0.1), how), draw(rows, columns)
    down, up = draw(inner, rank, scale=0.1), draw(rank, columns, scale=0.1)
    narrow = CompiledMatmul(how).adapted(a, *map(laid_out, (b, down, up), layouts), 0.5, out)
    expected = 0.5 * a.double() @ down.double()
    torch.testing.assert_close(narrow.double(), expected, atol=3e-5, rtol=0)
    assert_product(out, exact_product(a, b, how) + expected @ up.double(), a, b, how)


def int16_products(x, weight):
    """By both kernels. `x` needs enough rows to fill a vector, or decoding stays in float32."""
    layer = DecodeLinear(Format.INT16, LinearWeights(weight))
    return CompiledMatmul(Format.INT16)(x, weight.T), layer(x)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_integers_cannot_overflow(kernels, scale):
    """Each vector meets itself and its opposite, which is the worst case, as is a lone element."""
    torch.manual_seed(0)
    weight = torch.cat([draw(6, 2304), torch.ones(3, 2304), torch.eye(3, 2304)]).bfloat16()
    x = scale * torch.cat([weight, -weight, torch.zeros(1, 2304)])
    for found in int16_products(x, weight):
        expected = x.double() @ weight.double().T
        bound = 1e-3 * x.double().norm(dim=1, keepdim=True) * weight.double().norm(dim=1)
        assert ((found - expected).abs() <= bound).all()


def test_integers_are_closer_than_bfloat16_even_beside_an_outlier(kernels):
    torch.manual_seed(0)
    x, weight = draw(32, 1536), draw(96, 1536).bfloat16()
    x[16:, 7] *= 1e4
    exact = x.double() @ weight.double().T
    allowed = (exact_product(x, weight.T, Format.ROUNDED) - exact).view(2, -1).norm(dim=1) / 2
    for found in int16_products(x, weight):
        assert ((found - exact).view(2, -1).norm(dim=1) < allowed).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_integers_do_not_hide_what_is_not_finite(kernels, value):
    x, weight = torch.ones(32, 64), torch.ones(8, 64, dtype=torch.bfloat16)
    x[3, 5] = weight[2, 9] = value
    expected = (x @ weight.float().T).isfinite()
    for found in int16_products(x, weight):
        assert torch.equal(found.isfinite(), expected)


@pytest.mark.parametrize("how", Format)
def test_a_row_of_a_product_depends_on_neither_the_other_rows_nor_the_threads(kernels, how):
    a, b = draw(50, 700), stored(draw(300, 700), how).T
    together = CompiledMatmul(how)(a, b)
    torch.set_num_threads(1)
    assert torch.equal(CompiledMatmul(how)(a[17:18], b), together[17:18])


@pytest.mark.parametrize("how", [Format.ROUNDED, Format.PAIRED])
def test_inputs_round_as_pytorchs_do(kernels, how):
    """Ties go to the even neighbour, and a NaN stays one whatever its bits."""
    odd_nan = torch.tensor([-1], dtype=torch.int32).view(torch.float32).item()
    values = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, torch.inf, odd_nan]
    x, one = torch.zeros(len(values), 64), torch.ones(1, 64, dtype=torch.bfloat16)
    x[:, 5] = torch.tensor(values)
    for found in (CompiledMatmul(how)(x, one.T), DecodeLinear(how, LinearWeights(one))(x)):
        expected = x[:, 5].bfloat16().float()
        torch.testing.assert_close(found[:, 0], expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_onednn_gives_the_same_product_in_the_inputs_type(dtype, tolerance, layout):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    torch.manual_seed(0)
    a, b, out = draw(37, 64), laid_out(draw(64, 80, scale=0.1).to(dtype), layout), draw(37, 80)
    matmul, expected = OneDnnMatmul(dtype, otherwise=None), (a.double() @ b.double()).float()
    torch.testing.assert_close(matmul(a, b), expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(
        matmul(a, b, out.clone(), add=True), out + expected, atol=tolerance, rtol=0
    )
    narrow = b[:, :16].float()
    assert torch.equal(OneDnnMatmul(dtype, torch_matmul)(a, narrow), a @ narrow)


@pytest.mark.parametrize("how", Format)
@few
@given(
    rows=st.sampled_from([1, 3, 6, 11, 23, 64, 101]),
    inputs=st.sampled_from([7, 32, 65, 576, 1216]),
    outputs=st.integers(1, 110),
    rank=st.sampled_from([0, 3, 16, 40]),
    extras=st.booleans(),
)
def test_a_decoding_layer_adds_its_own_update(kernels, how, rows, inputs, outputs, rank, extras):
    torch.manual_seed(0)
    x, weight = draw(1, rows, inputs), stored(draw(outputs, inputs, scale=0.1), how)
    down, up = draw(rank, inputs, scale=0.1), draw(outputs, rank, scale=0.1)
    stretch, bias = draw(2, outputs)
    expected = exact_product(x, weight.T, how) + x.double() @ (up.double() @ down.double()).T
    factors = (down, up) if rank else (None, None)
    weights = LinearWeights(weight, *factors, *((stretch, bias) if extras else ()))
    if extras:
        expected, weight = expected * stretch + bias, weight * stretch[:, None]
    assert_product(DecodeLinear(how, weights)(x), expected, x, weight.T, how)


@few
@given(st.integers(1, 70), st.integers(1, 600), st.sampled_from([0.3, 1.0]))
def test_slices_add_up_to_a_whole_softmax(kernels, rows, width, temperature):
    torch.manual_seed(0)
    logits = draw(rows, 3 * width, scale=8)
    highest, total = torch.full((rows, 1), -torch.inf), torch.zeros(rows, 1)
    weights = torch.zeros(rows, 0)
    for part in map(torch.clone, logits.chunk(3, 1)):
        part = part.contiguous()
        decay = softmax_slice(part, highest, total, temperature)
        weights = torch.cat([weights * decay, part], 1)
    expected = (logits.double() / temperature).softmax(1).float()
    torch.testing.assert_close(weights / total, expected, atol=1e-6, rtol=1e-5)


@few
@given(st.integers(1, 300), st.integers(1, 40), st.sampled_from([1e-3, 1.0, 40.0]))
def test_elementwise_steps_on_columns_of_a_wider_tensor(kernels, rows, half, scale):
    torch.manual_seed(0)
    width, angles = 6 * half, draw(1, rows, half).repeat(1, 1, 2)
    (first, second), weight = draw(1, rows, 2 * width, scale=scale).chunk(2, -1), draw(width)

    def rotated(x):
        heads = x.unflatten(-1, (3, -1))
        turned = torch.cat([-heads[..., half:], heads[..., :half]], -1)
        return (heads * angles.cos()[:, :, None] + turned * angles.sin()[:, :, None]).flatten(2)

    agree(lambda x: Rotate.run(x, angles.cos(), angles.sin(), 1.0), rotated, first)
    agree(
        lambda x: RmsNorm.run(x, weight, 1e-2),
        lambda x: F.rms_norm(x, [width], weight.double(), 1e-2),
        first,
    )
    agree(SwiGlu.run, lambda gate, up: F.silu(gate) * up, first, second / scale)


@few
@given(
    seed=st.integers(0, 99),
    past=st.integers(0, 150),
    heads=st.sampled_from([(1, 1), (4, 2), (9, 3)]),
    dim=st.sampled_from([6, 64, 80]),
    window=st.sampled_from([None, 1, 7, 90]),
)
def test_tree_attention_equals_each_path_alone(kernels, seed, past, heads, dim, window):
    torch.manual_seed(0)
    (group,) = tiny.random_groups(random.Random(seed), [1], size=4, longest=48, letters=2)
    (segment,) = completion_segments(group.tokens, 0, None, 1000)
    positions = [past + position for position in segment.positions]
    visible = torch.zeros(len(positions), past + len(positions), dtype=torch.bool)
    for path in segment.paths:
        for depth, token in enumerate(path):
            history = [*range(past), *(past + index for index in path[: depth + 1])]
            visible[token, history[-(window or 0) :]] = True

    places = tree_places(past, segment.paths, positions)
    agree(
        lambda *qkv: tree_attention(*qkv, places, 0.3, window),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, visible, scale=0.3, enable_gqa=True),
        draw(1, heads[0], len(positions), dim),
        *draw(2, 1, heads[1], len(places), dim),
    )


@few
@given(
    lengths=st.lists(st.tuples(st.integers(0, 140), st.integers(1, 70)), min_size=1, max_size=4),
    dim=st.sampled_from([6, 64, 80, 128]),
    window=st.sampled_from([None, 1, 80]),
    cap=st.sampled_from([None, 2.0]),
    sinks=st.booleans(),
    sharing=st.sampled_from([1, 3, 5, 7]),
)
@pytest.mark.parametrize("attention", [SpanAttention, SharedPagesAttention])
def test_decoding_reads_each_rows_own_history(
    kernels, attention, lengths, dim, window, cap, sinks, sharing
):
    torch.manual_seed(0)
    count, variant = len(lengths), Variant(0.3, window, cap, draw(2 * sharing) if sinks else None)
    blocks, rows = BlockManager(100), []
    for number, (prompt, _) in enumerate(lengths):  # Two families of prompts, with one start.
        input = ModelInput((*[0] * 20, *[1 + number % 2] * 121)[: prompt + 1])
        rows.append(Row(Request(input, SamplingParams(70)), blocks.acquire(input.ids[:-1], 70)))
    for step in range(70):  # In turn, so that a row's pages are not all consecutive.
        for row, (_, written) in zip(rows, lengths, strict=True):
            row.request.ids = [0] * min(step, written - 1)
            blocks.extend(row.lease, row.length + 1)
    all_keys, all_values = draw(2, 2, 2, 100 * PAGE + 1, dim)
    query, key, value = (draw(1, heads, count, dim) for heads in (2 * sharing, 2, 2))
    kernel = attention()
    tables = list(map(torch.from_numpy, kernel.tables(rows, 1, 100 * PAGE, None)))
    positions = torch.tensor([row.length for row in rows])
    writes = torch.tensor([row.slots[row.length] for row in rows])
    layout = kernel.layout(all_keys, all_values, DecodeStep(tables, positions, writes, None))
    out = layout.attend(1, query, key, value, variant)

    for row, seated in enumerate(rows):
        history = seated.slots[: seated.length + 1][-(window or 0) :]
        keys, values = all_keys[1][:, history], all_values[1][:, history]
        assert torch.equal(keys[:, -1], key[0, :, row])
        assert torch.equal(values[:, -1], value[0, :, row])
        scores = query[:, :, row, None] @ keys.repeat_interleave(sharing, 0).mT
        expected = variant.probabilities(scores, torch.zeros(1)) @ values.repeat_interleave(
            sharing, 0
        )
        torch.testing.assert_close(out[0, row], expected[0, :, 0], atol=3e-5, rtol=0)


@few
@given(
    seed=st.integers(0, 99),
    dims=st.sampled_from([(1, 1), (5, 19), (16, 64), (24, 140)]),
    forgetting=st.sampled_from([0.01, 1.0, 100.0]),
)
def test_the_delta_rule_on_a_tree_equals_each_chain_alone(kernels, seed, dims, forgetting):
    torch.manual_seed(seed)
    rng, (key_dim, value_dim), chains = random.Random(seed), dims, []
    for number in range(rng.randint(1, 6)):
        first = chains[-1][1] if chains else 0
        chains.append((first, first + rng.choice([1, 2, 16, 35]), rng.randrange(2 + number)))
    tokens = chains[-1][1]

    def by_definition(roots, query, key, value, log_decay, beta):
        states, out = list(roots), []
        for first, end, source in chains:
            state = states[source]
            for t in range(first, end):
                state = state * log_decay[t].exp()[:, None, None]
                error = value[t] - torch.einsum("hk,hkv->hv", key[t], state)
                state = state + torch.einsum("h,hk,hv->hkv", beta[t], key[t], error)
                out.append(torch.einsum("hk,hkv->hv", query[t], state))
            states.append(state)
        return torch.stack(out), torch.stack(states)

    agree(
        lambda roots, *inputs: torch.cat([x.flatten() for x in delta_tree(chains, roots, inputs)]),
        lambda *inputs: torch.cat([x.flatten() for x in by_definition(*inputs)]),
        draw(2, 3, key_dim, value_dim, scale=0.3),
        *F.normalize(draw(2, tokens, 3, key_dim), dim=-1),
        draw(tokens, 3, value_dim, scale=0.3),
        -forgetting * torch.rand(tokens, 3),
        torch.rand(tokens, 3),
    )


def test_a_head_that_forgets_at_once_gets_a_tiny_gradient_and_not_noise(kernels):
    """Adam would scale the noise up to a whole step."""
    torch.manual_seed(0)
    query, key = F.normalize(draw(2, 20, 1, 16), dim=-1)
    value, beta, weights = draw(20, 1, 16), torch.rand(20, 1), draw(20, 1, 16)
    log_decay = torch.full((20, 1), -20.0, requires_grad=True)
    out, _ = delta_tree(
        [(0, 20, 0)], torch.zeros(1, 1, 16, 16), (query, key, value, log_decay, beta)
    )
    (out * weights).sum().backward()

    # To first order in the decay, a token finds only what the one before it wrote.
    q, k, v, b, w = (x[:, 0].double() for x in (query, key, value, beta, weights))
    reads = q[1:] - (b * (q * k).sum(-1))[1:, None] * k[1:]
    expected = b[:-1] * (reads * k[:-1]).sum(-1) * (w[1:] * v[:-1]).sum(-1)
    found = log_decay.grad[1:, 0].double() / math.exp(-20)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@few
@given(st.integers(1, 4), st.integers(1, 20), st.sampled_from([1, 37, 600]))
def test_a_convolution_meets_the_rows_of_its_windows(kernels, width, tokens, channels):
    torch.manual_seed(0)
    taps, windows = draw(width, channels), torch.randint(7, (width, tokens))
    agree(
        lambda x: convolve(x, taps, windows),
        lambda x: (x[windows] * taps[:, None]).sum(0),
        draw(7, channels),
    )


def test_a_nan_comes_through(kernels):
    x = torch.full((1, 1, 2, 4), torch.nan)
    assert SwiGlu.run(x, torch.ones_like(x)).isnan().all()
    places = tree_places(0, [range(2)], range(2))
    assert tree_attention(x, *torch.ones(2, 1, 1, 2, 4), places, 1.0, None).isnan().all()


def test_another_number_type_is_refused_not_misread():
    with pytest.raises(TypeError, match="take float32 or bfloat16"):
        CompiledMatmul(Format.WIDENED)(torch.ones(2, 2), torch.ones(2, 2, dtype=torch.float16))
    with pytest.raises(TypeError, match="take float32"):
        SwiGlu.run(*torch.ones(2, 4, dtype=torch.bfloat16))


def varied(kind, **changes):
    """Norms start at one and biases at zero, which would hide a mix-up."""
    model = tiny.model(kind, **changes)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += draw(len(parameter), scale=0.2)
    return model


@pytest.mark.parametrize("kind", tiny.FAST)
def test_a_model_learns_the_same_without_them(kind):
    groups = tiny.random_groups(random.Random(0), (9, 300, 6))
    backends = [tiny.backend(varied(kind), beta=0.1, cpu_kernels=on) for on in (True, False)]
    assert ["C kernels" in backend.info.description for backend in backends] == [True, False]
    for backend in backends:
        backend.learner.forward_backward(groups)
    torch.testing.assert_close(*map(tiny.gradients, backends), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 64}),
        ("mistral", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {}),
    ],
)
def test_whole_blocks_decode_as_the_model_does(kind, changes, monkeypatch):
    backend, calls = tiny.backend(varied(kind, **changes)), []
    monkeypatch.setattr(fused_blocks, "call", lambda *args: (calls.append(1), library.call(*args)))
    prompts = [group.prompt.ids for group in tiny.random_groups(random.Random(1))]
    for prompt, group in zip(
        prompts, tiny.sample(backend, prompts, 4, temperature=0.5), strict=True
    ):
        for each in group:
            expected = tiny.own_logprobs(backend.model.policy.model, prompt, each.ids, 0.5)
            assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert calls


@pytest.mark.parametrize("part", ["", "mlp", "self_attn", "input_layernorm"])
def test_a_forward_that_the_owner_replaced_is_still_run(part):
    model = tiny.model()
    module = model.model.layers[0].get_submodule(part)

    def halved(*args, forward=module.forward, **keywords):
        out = forward(*args, **keywords)
        return (out[0] / 2, None) if isinstance(out, tuple) else out / 2

    module.forward = halved
    backend = tiny.backend(model)
    ((each,),) = tiny.sample(backend, [(5, 6, 7)], count=1, stop_below=0)
    expected = tiny.own_logprobs(backend.model.policy.model, (5, 6, 7), each.ids)
    assert backend.model.fast
    assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_training_goes_on_and_says_so(compiler, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(library, "load", library.build)
    monkeypatch.setattr(library, "available", library.available.__wrapped__)
    trainer = tiny.trainer()
    assert "cannot be compiled" in caplog.text
    assert trainer.update(trainer.generate(["hi"]), [[1, 0, 0, 0]])["grad_norm"] > 0


def test_a_build_is_stored_mended_or_done_without(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SOURCES", [library.FOLDER / "elementwise.c"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    library.build("-O0")
    (stored,) = tmp_path.glob("first/groupwise/*")
    stamp = stored.stat().st_mtime_ns
    library.build("-O0")
    assert stored.stat().st_mtime_ns == stamp

    damaged = tmp_path / "second/groupwise" / stored.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    assert library.build("-O0").swiglu
    assert damaged.stat().st_size

    monkeypatch.setenv("XDG_CACHE_HOME", str(damaged))  # A file, so nothing can be stored there.
    assert library.build("-O0").swiglu


def test_a_user_with_no_home(monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(library, "SOURCES", [library.FOLDER / "elementwise.c"])
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(library.Path, "home", homeless)
    assert library.build("-O0").swiglu
