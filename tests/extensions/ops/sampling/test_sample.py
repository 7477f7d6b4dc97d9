"""The op `sample`. Its distribution is read exactly, at both ends of each token's share."""

import math
import random

import pytest
import torch

from kernel_loader import KernelLoader, record_calls
from kernel_loader.extensions.ops.sampling.samples import chances, textbook

LAST = math.nextafter(1, 0)
SLACK = 2**-21  # a few roundings of float32


@pytest.fixture(params=["cpu", "reference"], scope="module")
def sample(request):
    return KernelLoader(strict=True).load(f"sample_{request.param}")


def drawn(sample, row, uniform, history=None, **options):
    uniform = torch.as_tensor(uniform, dtype=torch.float64)
    history = None if history is None else history.expand(len(uniform), -1)
    return sample(row.expand(len(uniform), -1), uniform, history, **options)


def assert_distribution(sample, row, want, most=40, **options):
    """Just inside both ends of a token's share, that token is drawn; so no other lies between.

    Beyond `most` tokens, it looks at the least likely, where the filters cut, and at some others.
    """
    ends = want.cumsum(0)
    (tokens,) = (want > 4 * SLACK).nonzero(as_tuple=True)
    if len(tokens) > most:
        rarest = tokens[want[tokens].argsort(stable=True)[: most // 2]]
        tokens = torch.cat([rarest, tokens[:: 2 * len(tokens) // most]])
    inside = torch.cat([ends[tokens] - want[tokens] + SLACK, ends[tokens] - SLACK])
    assert drawn(sample, row, inside, **options).tolist() == tokens.tolist() * 2, options
    on_the_edge = torch.cat([ends[tokens].clamp(max=LAST), ends.new_tensor([0, LAST])])
    assert want[drawn(sample, row, on_the_edge, **options)].all(), options


def random_call(seed):
    pick, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    size = pick([1, 2, 15, 64, 257, 1000, 3001])
    row = torch.randn(size, generator=generator) * pick([0.01, 1, 4]) + pick([0, -30, 9])
    row = pick([row, row.bfloat16().float(), row.round(), row.sort().values])
    hidden = torch.rand(size, generator=generator) < pick([0, 0, 0.5, 0.99])
    hidden[pick(range(size))] = False
    row[hidden] = pick([-math.inf, -1e30])
    return row, {
        "temperature": pick([1.0, 0.7, 2.5]),
        "top_k": pick([0, 0, 1, 7, 50, 900, 5000]),
        "top_p": pick([1.0, 0.0, 0.3137, 0.9013]),
        "min_p": pick([0.0, 0.0, 0.021, 0.93, 1.0]),
        "min_tokens_to_keep": pick([1, 1, 3, 70]),
    }


def stock_chances(row, history, repetition_penalty, temperature, min_tokens_to_keep, **filters):
    stock = pytest.importorskip("transformers")
    scores = stock.RepetitionPenaltyLogitsProcessor(repetition_penalty)(history[None], row[None])
    scores = stock.TemperatureLogitsWarper(temperature)(None, scores)
    order = scores[0].argsort(stable=True)
    for name, kind, off in [
        ("top_k", stock.TopKLogitsWarper, 0),
        ("top_p", stock.TopPLogitsWarper, 1),
        ("min_p", stock.MinPLogitsWarper, 0),
    ]:
        if filters.get(name, off) != off:
            scores = kind(filters[name], min_tokens_to_keep=min_tokens_to_keep)(None, scores)
    # Which of several equal tokens survive a cut is an accident of torch's unstable sort.
    rising = scores[0].double().softmax(0).sort().values
    return torch.empty_like(rising).index_put((order,), rising)


def test_the_distribution_is_that_of_the_formula(sample):
    for seed in range(120):
        row, options = random_call(seed)
        assert_distribution(sample, row, chances(row.double(), **options), 16, **options)


def test_the_distribution_is_that_of_transformers(sample):
    for seed in range(200, 320):
        row, options = random_call(seed)
        options["top_p"] = options["top_p"] or 0.0113  # at 0, its sum may round to more than 1
        history = torch.randint(len(row), (50,), generator=torch.Generator().manual_seed(seed))
        options |= {"history": history, "repetition_penalty": [1.0, 1.3, 0.8][seed % 3]}
        assert_distribution(sample, row, stock_chances(row, **options), 16, **options)


@pytest.mark.parametrize("size", [2, 4, 5, 10, 20, 100, 1000])
def test_a_boundary_that_is_met_exactly_falls_as_in_transformers(sample, size):
    options = {"history": torch.tensor([0]), "repetition_penalty": 1.0, "temperature": 1.0}
    for top_p in (0.1, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95):
        options |= {"top_p": top_p, "min_tokens_to_keep": 1}
        row = torch.zeros(size)
        assert_distribution(sample, row, stock_chances(row, **options), 4, **options)


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 50}, {"top_p": 0.8731}, {"top_k": 20_000, "min_p": 0.3}], ids=str
)
@pytest.mark.parametrize("spread", [0.05, 3])
def test_a_real_vocabulary(options, spread):
    row = torch.randn(49_157, generator=torch.Generator().manual_seed(0)).mul(spread).bfloat16()
    with record_calls() as calls:
        want = chances(row.double(), **options)
        assert_distribution(KernelLoader().load("sample"), row, want, **options)
    assert [*calls.counts] == ["sample_cpu"]


def test_scores_of_every_magnitude(sample):
    """Halving their range by value would take hundreds of passes."""
    powers = 2.0 ** torch.arange(-140, 120, 0.25)
    row = torch.cat([-powers, torch.tensor([0.0, -0.0])])
    for top_k in (1, 3, 200, 600, 1030):
        assert_distribution(sample, row, chances(row.double(), top_k=top_k), top_k=top_k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_greedy_is_argmax(sample, dtype):
    generator = torch.Generator().manual_seed(0)
    for size in (1, 3, 63, 64, 256, 257, 5000):
        logits = torch.randn(40, size, generator=generator).round().to(dtype)
        for first, value in enumerate([-math.inf, math.inf, math.nan], 1):
            places = torch.randint(size, (40 - 10 * first, 2), generator=generator)
            logits[10 * first :].scatter_(1, places, value)
        logits[0], logits[1, -1] = -math.inf, 9
        assert torch.equal(sample(logits), logits.argmax(1))
        assert torch.equal(sample(logits, banned=torch.tensor([-1, size])), logits.argmax(1))


def test_rows_are_independent_on_any_number_of_threads(sample):
    generator = torch.Generator().manual_seed(1)
    logits, uniform = torch.randn(9, 9000, generator=generator), torch.rand(9, generator=generator)
    history = torch.randint(9000, (9, 4000), generator=generator)
    options = {"top_k": 20, "frequency_penalty": -0.7, "presence_penalty": 0.3}
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        got = sample(logits, uniform, history, **options)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(got, textbook(logits, uniform, history, **options))


def test_a_growing_history_needs_one_plan():
    sample = KernelLoader().load("sample")
    logits, history = torch.tensor([[4.0, 3.9, 3.8, 3.7, 3.6]]), torch.zeros(1, 0).long()
    for _ in range(5):
        token = sample(logits, history=history, repetition_penalty=2.0)
        history = torch.cat([history, token[:, None]], 1)
    assert history.tolist() == [[0, 1, 2, 3, 4]]
    assert sum(map(len, sample._plans.values())) == 1


def test_a_banned_nan_does_no_harm(sample):
    row = torch.tensor([math.nan, 0, math.inf])
    assert drawn(sample, row, [0, LAST], banned=torch.tensor([0, 2])).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.tensor([[0, math.nan]])}, ValueError, r"NaN or \+inf"),
        ({"logits": torch.tensor([[0, math.inf]])}, ValueError, r"NaN or \+inf"),
        ({"logits": torch.tensor([[0, 3e38]]), "temperature": 0.1}, ValueError, r"NaN or \+inf"),
        ({"logits": torch.full((1, 2), -math.inf)}, ValueError, "all -inf or banned"),
        ({"banned": torch.arange(2)}, ValueError, "all -inf or banned"),
        ({"uniform": torch.ones(1)}, ValueError, "uniform must be at least 0 and below 1"),
        ({"uniform": torch.tensor([math.nan])}, ValueError, "uniform must be at least 0"),
        ({"uniform": torch.zeros(2)}, ValueError, r"uniform has shape \(2,\)"),
        ({"uniform": torch.zeros(1).half()}, TypeError, "uniform has dtype float16"),
        ({"logits": torch.zeros(2)}, ValueError, r"logits has shape \(2,\)"),
        ({"logits": torch.zeros(1, 0)}, ValueError, r"logits has shape \(1, 0\)"),
        ({"logits": torch.zeros(1, 2).long()}, TypeError, "logits has dtype int64"),
        ({"history": torch.zeros(2, 2).long()}, ValueError, "history has shape"),
        ({"history": torch.zeros(1, 2)}, TypeError, "history has dtype float32"),
        ({"banned": torch.zeros(1, 1).long()}, ValueError, "banned has shape"),
        ({"presence_penalty": 1.0}, ValueError, "history is None"),
        ({"repetition_penalty": 0.0}, ValueError, "repetition_penalty is 0.0"),
        ({"temperature": 0.0}, ValueError, "temperature is 0.0"),
        ({"temperature": math.nan}, ValueError, "temperature is nan"),
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ({"min_p": -0.1}, ValueError, "min_p is -0.1"),
        ({"min_tokens_to_keep": 0}, ValueError, "min_tokens_to_keep is 0"),
    ],
)
def test_bad_input(sample, changes, error, message):
    with pytest.raises(error, match=message):
        sample(**{"logits": torch.zeros(1, 2), "uniform": torch.zeros(1)} | changes)
