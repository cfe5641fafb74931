"""The compact update rule: against a plain reference of the format, and against AdamW where few bits could go wrong."""

import numpy as np
import pytest
import torch

from megatrain_cli.hardware.compiler import Compiler, vary
from megatrain_cli.hardware.device import open_device
from megatrain_cli.optim.rules import Hyperparameters, compact, random_bits
from tests.support import compact_reference as reference

pytestmark = pytest.mark.slow  # numba takes a second or two for each kernel
both_precisions = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
host_and_device = pytest.mark.parametrize("on_host", [True, False], ids=["host", "device"])
FAR_POSITION = 2**40 - 1024  # the index of a group passes 32 bits within the run


def settings(step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, gradient_scale=1.0, seed=0):
    return Hyperparameters(step, lr, betas, eps, weight_decay, gradient_scale, seed)


class State:
    """The planes of one matrix, as tensors."""

    def __init__(self, weights, dtype=torch.bfloat16, device="cpu"):
        self.dtype = dtype
        bits = weights.to(device).view(torch.int32) & -256
        self.working = bits.view(torch.float32)
        self.remainder = None
        if dtype == torch.bfloat16:
            self.working = ((bits + 0x8000) >> 16).short()
            self.remainder = (bits >> 8).to(torch.int8)
        codes = [torch.zeros(len(bits), dtype=kind, device=device) for kind in (torch.int8, torch.uint8)]
        self.moments = (*codes, *(torch.zeros(len(bits) // 128, device=device) for _ in range(2)))

    @property
    def weights(self):
        if self.remainder is None:
            return self.working.cpu().clone()
        return ((self.working.int() << 16) + (self.remainder.int() << 8)).view(torch.float32).cpu()

    def planes(self):
        return reference.Planes(self.weights.numpy(), *(plane.cpu().numpy().copy() for plane in self.moments))

    def update_on_host(self, gradient, hyper, position=0, span=slice(None), weights=True, moments=True):
        start, stop, _ = span.indices(len(gradient))
        groups = slice(start // 128, stop // 128)
        planes = tuple(
            plane.numpy()[cut] for plane, cut in zip(self.moments, (span, span, groups, groups), strict=True)
        )
        remainder = None if self.remainder is None else self.remainder.numpy()[span]
        values = gradient.to(self.dtype).view(self.working.dtype).numpy()[span]
        c = compact.coefficients(hyper)
        compact.on_host(self.working.numpy()[span], remainder, planes, values, c, weights, moments, position + start)

    def update_on_device(self, gradient, hyper, position=0, kernel=compact.on_device):
        device = self.working.device
        c = torch.from_numpy(np.array(compact.coefficients(hyper))).to(device)
        remainder = None if self.remainder is None else vary(self.remainder, 0)
        moments = tuple(vary(plane, 0) for plane in self.moments)
        values = vary(gradient.to(device, self.dtype), 0)
        kernel(vary(self.working, 0), remainder, moments, values, c, torch.tensor(position, device=device))


class BesideAdamW:
    """Compact state and torch.optim.AdamW, from the same weights."""

    def __init__(self, weights, **options):
        self.state = State(weights)
        self.start = self.state.weights
        self.exact = self.start.clone()
        self._hyper = settings(0, **options)
        names = ("lr", "betas", "eps", "weight_decay")
        self.adamw = torch.optim.AdamW([self.exact], **{name: getattr(self._hyper, name) for name in names})

    def update(self, gradient, exact_gradient=None):
        self._hyper = self._hyper._replace(step=self._hyper.step + 1)
        self.state.update_on_host(gradient, self._hyper)
        self.exact.grad = (gradient if exact_gradient is None else exact_gradient).bfloat16().float()
        self.adamw.step()

    def moves(self):
        """How far the weights have come, with compact state and with AdamW."""
        return self.state.weights.double() - self.start, self.exact.double() - self.start


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def varied_gradient(size, dtype):
    """Magnitudes that differ within groups and between them, with some zeros and a group of nothing else."""
    scales = 10.0 ** torch.randint(-18, 3, (size // 128,)).repeat_interleave(128)
    gradient = torch.randn(size) * 10.0 ** torch.randint(-2, 1, (size,)) * scales
    gradient[:128] = 0
    gradient[::7] = 0
    return gradient.to(dtype).float()


def assert_same(actual, expected):
    for plane, expected_plane in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(plane, expected_plane)


def assert_same_but_for_ties(actual, expected):
    """A last bit of the arithmetic may tip a value that lies on the threshold that its draw sets.

    A compiled GPU kernel fuses products with sums, which may move any weight's last bit. One draw in 256 then tips it.
    """
    for name in ("weights", "first_codes", "second_codes"):
        values, expected_values = getattr(actual, name), getattr(expected, name)
        assert np.mean(values != expected_values) < (2 / 256 if name == "weights" else 2e-3), name
        tolerance = {"rtol": 2**-14, "atol": 1e-8} if name == "weights" else {"atol": 1}
        np.testing.assert_allclose(values.astype(float), expected_values.astype(float), **tolerance)
    np.testing.assert_allclose(actual[3:], expected[3:], rtol=1e-6)


@both_precisions
def test_the_host_equals_the_reference(dtype):
    state = State(torch.randn(2432) * 0.02, dtype)  # the last block is short
    for step in range(1, 21):
        gradient = varied_gradient(2432, dtype)
        hyper = settings(step, weight_decay=0.1, gradient_scale=0.7, seed=2**70 + 5)
        expected = reference.update(state.planes(), gradient.numpy(), hyper, FAR_POSITION)
        state.update_on_host(gradient, hyper, FAR_POSITION)
        assert_same_but_for_ties(state.planes(), expected)
        np.testing.assert_array_equal(state.weights, expected.weights)
    torch.testing.assert_close(state.working.view(dtype).float(), state.weights, rtol=2**-8, atol=0)


@pytest.mark.gpu_tier
@pytest.mark.parametrize(
    ("dtype", "compile"),
    [(torch.bfloat16, False), (torch.float32, False), (torch.bfloat16, True)],
    ids=["bf16", "fp32", "compiled"],
)
def test_the_device_equals_the_reference(monkeypatch, device, dtype, compile):
    monkeypatch.setattr(compact, "_EAGER_PIECE_SIZE", 1024)
    kernel = Compiler(open_device(device)[0], compile, print).run(compact.on_device, lambda kernel: kernel)
    for size in (2432, 4096):
        state = State(torch.randn(size) * 0.02, dtype, device)
        for step in range(1, 6):
            gradient = varied_gradient(size, dtype)
            hyper = settings(step, weight_decay=0.1, gradient_scale=0.7, seed=size)
            expected = reference.update(state.planes(), gradient.numpy(), hyper, FAR_POSITION - size)
            with torch.compiler.set_stance("default" if (size, step) == (2432, 1) else "fail_on_recompile"):
                state.update_on_device(gradient, hyper, FAR_POSITION - size, kernel)
            assert_same_but_for_ties(state.planes(), expected)


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_the_kernel_gives_the_bits_of_the_host(device="cuda"):
    from megatrain_cli.optim.rules import triton_compact

    def kernel(*arguments):
        *planes, position = arguments
        triton_compact.update(*planes, int(position))

    weights = torch.randn(2432) * 0.02  # the last program has a short share
    on_host = State(weights)
    on_device = State(weights, device=device)
    for step in range(1, 31):
        gradient = torch.randn(2432) * 10.0 ** torch.randint(-6, 1, (2432,))
        gradient[:128] = 0
        gradient[128:256:7] = 0
        if step == 20:
            gradient[[300, 500, 700]] = torch.tensor([torch.nan, torch.inf, 1e30])
        hyper = settings(step, weight_decay=0.1, gradient_scale=0.7, seed=2**70 + 5)
        on_host.update_on_host(gradient, hyper, FAR_POSITION)
        on_device.update_on_device(gradient, hyper, FAR_POSITION, kernel)
        assert_same(on_device.planes(), on_host.planes())


@both_precisions
def test_the_device_gives_the_bits_of_the_host(monkeypatch, device, dtype):
    if device == "cpu":  # where torch's square root may be a last bit off
        monkeypatch.setattr(torch.Tensor, "sqrt", lambda values: torch.from_numpy(np.sqrt(values.numpy())))
    weights = torch.randn(2**14) * 0.02
    on_host = State(weights, dtype)
    on_device = State(weights, dtype, device)
    for step in range(1, 31):
        gradient = torch.randn(2**14) * 10.0 ** torch.randint(-6, 1, (2**14,))
        hyper = settings(step, weight_decay=0.1, gradient_scale=0.7)
        on_host.update_on_host(gradient, hyper, FAR_POSITION)
        on_device.update_on_device(gradient, hyper, FAR_POSITION)
    assert_same(on_device.planes(), on_host.planes())


@both_precisions
def test_pieces_and_two_passes_give_the_bits_of_one_call(dtype):
    weights = torch.randn(2432)
    once = State(weights, dtype)
    twice = State(weights, dtype)
    for step in range(1, 11):
        gradient = varied_gradient(2432, dtype)
        hyper = settings(step, weight_decay=0.1, gradient_scale=0.7)
        once.update_on_host(gradient, hyper, 640)
        for span in (slice(384, 2432), slice(0, 384)):
            twice.update_on_host(gradient, hyper, 640, span, moments=False)
        for span in (slice(0, 1152), slice(1152, 2432)):
            twice.update_on_host(gradient, hyper, 640, span, weights=False)
    assert_same(twice.planes(), once.planes())


def test_draws_are_even_and_unrelated():
    def draws(seed, step):
        """Those of the weight and of each moment, with a mean of 0 and a variance of 1 if they are even."""
        parts = random_bits.step_key(seed, step)
        of_groups = random_bits.group_word(parts[0] + (parts[1] << 16), parts[2] + (parts[3] << 16), torch.arange(8192))
        words = random_bits.value_words(of_groups[:, None], torch.arange(128))
        fields = [((words >> low) % 2**count + 0.5) / 2**count for low, count in ((0, 8), (8, 14), (22, 10))]
        return (torch.stack(fields) - 0.5) * 12**0.5

    these = draws(0, 1)
    others = torch.cat([these, draws(0, 2), draws(1, 1), draws(1, 0), these.roll(1, 1), these.roll(1, 2)]).flatten(1)
    torch.testing.assert_close(others @ others.T / 2**20, torch.eye(18), rtol=0, atol=0.005)
    for field in these:  # each pair of places in a group
        torch.testing.assert_close(field.T @ field / 8192, torch.eye(128), rtol=0, atol=0.06)


@pytest.mark.parametrize("share", [0.001, 0.005, 0.01, 0.3, 0.99])
def test_moments_decode_to_the_right_average(share):
    gradient = torch.full((2**13, 128), -share)
    gradient[:, 0] = 1
    state = State(torch.zeros(2**20), torch.float32)
    state.update_on_host(gradient.flatten(), settings(1))
    first, second = (moment[:, 1:].double().mean().item() for moment in compact.decode_moments(state.moments))
    # Within a thousandth of the distance between two codes.
    assert first == pytest.approx(-0.1 * share, abs=0.1 * (1 + share) ** 2 / 254 * 1e-3)
    root = max(share, 1 / 255)
    assert second == pytest.approx(0.001 * root**2, abs=0.001 * 2 * root / 255 * 1e-3)


@pytest.mark.parametrize("start", [0.02, -0.02, 2**-6])
def test_a_thousand_tiny_updates_add_up(start):
    run = BesideAdamW(torch.full((1024,), start), lr=1e-7)
    gradient = torch.rand(1024) + 0.5
    for _ in range(1000):
        run.update(gradient)
    assert run.moves()[0].mean().item() == pytest.approx(-1e-4, rel=0.02)


def test_the_second_moment_does_not_stall():
    """Beside a steady gradient, which holds the scale, each step changes the others by a small part of a code."""
    run = BesideAdamW(torch.zeros(4096))
    for size, steps in ((0.5, 1500), (0.1, 2000), (0.3, 1000)):
        gradient = torch.full((32, 128), size)
        gradient[:, 0] = 1
        for _ in range(steps):
            run.update(gradient.flatten())
        second = compact.decode_moments(run.state.moments)[1]
        expected = run.adamw.state[run.exact]["exp_avg_sq"].view(32, 128)
        assert second[:, 1:].mean().item() == pytest.approx(expected[:, 1:].mean().item(), rel=0.02)


@pytest.mark.parametrize("outlier", [1e2, 1e3, 1e6])
@pytest.mark.parametrize("every", [1, 200])
def test_an_outlier_does_not_let_its_neighbours_take_huge_steps(outlier, every):
    run = BesideAdamW(torch.zeros(1024))
    before = torch.zeros(2, 1024)
    steps = []
    for step in range(600):
        gradient = torch.randn(1024)
        if step % every == 0:
            gradient[::128] *= outlier
        run.update(gradient)
        assert run.state.moments[1].all()
        after = torch.stack(run.moves())
        steps.append(after - before)
        before = after
    actual, expected = torch.stack(steps, 1)
    # At the lowest codes the second moment is noisy, and a step gains more from a low one than it loses by a high one.
    assert actual.norm() < 1.6 * expected.norm()
    assert actual.abs().max() < 3 * expected.abs().max()


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.0)])
def test_the_second_moment_is_never_zero_under_a_first(betas):
    state = State(torch.zeros(4096))
    for step in range(1, 21):
        gradient = varied_gradient(4096, torch.bfloat16) * (torch.rand(4096) < 0.3)
        state.update_on_host(gradient * 1e-3, settings(step, betas=betas))
        first, second = compact.decode_moments(state.moments)
        assert first.any() and second[first != 0].all()


@pytest.mark.parametrize("row_size", [128, 64], ids=["whole groups", "straddling"])
def test_idle_rows_stay_where_adamw_leaves_them(row_size):
    """Every other row has a gradient at each step, of a size that varies widely. The rest have one, early."""
    run = BesideAdamW(torch.randn(2048) * 0.02)
    idle = torch.arange(2048) // row_size % 2 == 1
    for step in range(1, 3001):
        gradient = torch.randn(2048) * torch.randn(()).exp()
        run.update(gradient if step == 20 else gradient * ~idle)
        if step == 300:
            settled = run.state.weights[idle]
    assert torch.equal(run.state.weights[idle], settled)
    actual, expected = (move[idle] for move in run.moves())
    # In a shared group their moments have only the lowest codes, so that one move is rough.
    assert actual.abs().max() < (2 if row_size == 128 else 5) * expected.abs().max()
    assert (actual - expected).norm() < (0.1 if row_size == 128 else 0.7) * expected.norm()


def test_rows_that_rarely_get_a_gradient_follow_adamw():
    run = BesideAdamW(torch.randn(3072) * 0.02)
    chances = torch.tensor([1, 0.01, 0.003, 0.01]).repeat(4)  # for rows of one and a half groups
    for _ in range(3000):
        run.update(torch.randn(3072) * (torch.rand(16) < chances).repeat_interleave(192))
    actual, expected = (move[chances.repeat_interleave(192) < 1] for move in run.moves())
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_values_without_a_gradient_only_decay(weight_decay):
    run = BesideAdamW(torch.rand(4096) * 0.02 + 0.01, lr=1e-5, weight_decay=weight_decay)
    unused = torch.arange(4096) % 256 >= 64  # half of one group, and all of the next
    for _ in range(1000):
        run.update(torch.randn(4096) * ~unused)
    actual, expected = (move[unused] for move in run.moves())
    assert actual.mean().item() == pytest.approx(expected.mean().item(), rel=0.02, abs=0)
    assert actual.max() <= 0
    assert not any(codes[unused].any() for codes in run.state.moments[:2])


@host_and_device
def test_decaying_scales_never_become_denormals(device, on_host):
    """Arithmetic on those is many times slower, and their reciprocals are infinite."""
    state = State(torch.randn(256), device="cpu" if on_host else device)
    update = state.update_on_host if on_host else state.update_on_device
    for step in range(1, 301):
        update(torch.randn(256) if step == 1 else torch.zeros(256), settings(step, betas=(0.5, 0.6), eps=1e-30))
        for values in (*state.moments[2:], *compact.decode_moments(state.moments)):
            assert ((values == 0) | (values.abs() > 2**-120)).all()
    assert not state.moments[0].any()
    assert state.weights.abs().max() < 5


@both_precisions
@host_and_device
def test_zeros_stay_zeros(device, dtype, on_host):
    state = State(torch.zeros(256), dtype, "cpu" if on_host else device)
    update = state.update_on_host if on_host else state.update_on_device
    for step in range(1, 51):
        update(torch.cat([torch.randn(50), torch.zeros(206)]), settings(step, weight_decay=0.1))
    planes = state.planes()
    assert planes.weights[:50].all()
    assert not any(plane[50:].view(np.uint8).any() for plane in planes[:3])
    assert planes.first_scales[1] == planes.second_scales[1] == 0


@both_precisions
@host_and_device
def test_a_gradient_that_is_not_finite_spoils_its_weight_alone(device, dtype, on_host):
    weights = torch.randn(640)
    state = State(weights, dtype, "cpu" if on_host else device)
    update = state.update_on_host if on_host else state.update_on_device
    gradient = torch.ones(640)
    gradient[:256:128] = torch.tensor([torch.inf, -torch.inf])
    gradient.view(torch.int32)[256:512:128] = torch.tensor([0x7FFFFFFF, -1])  # NaNs, which a carry would make zeros
    gradient[512] = 1e30  # finite, though its square is not
    for step in range(1, 4):
        update(gradient if step == 1 else torch.ones(640), settings(step))
        spoiled = ~gradient.isfinite()
        assert torch.equal(state.working.view(dtype).isnan().cpu(), spoiled)
        assert torch.equal(state.weights.isnan(), spoiled)
    neighbours = gradient == 1
    torch.testing.assert_close(state.weights[neighbours], weights[neighbours] - 3e-3, rtol=2e-4, atol=1e-5)


def test_a_long_noisy_optimisation_ends_as_adamw_does():
    """A quadratic whose curvature varies a hundredfold within each group, with noise in proportion."""
    curvature = 10 ** (torch.rand(4096) * 2 - 2)
    target = torch.randn(4096) * 0.05
    run = BesideAdamW(torch.randn(4096) * 0.02, lr=2e-4, weight_decay=0.1)
    for step in range(1, 4001):
        noise = torch.randn(4096) * 0.1
        run.update(curvature * (run.state.weights - target + noise), curvature * (run.exact - target + noise))
        if step % 500 == 0:
            actual, expected = ((curvature * (w - target) ** 2).sum().item() for w in (run.state.weights, run.exact))
            assert actual == pytest.approx(expected, rel=0.03)
    actual, expected = run.moves()
    assert (actual - expected).norm() < 0.02 * expected.norm()
