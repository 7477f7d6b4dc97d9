"""Extensions from outside: ColossalAI's classes, loader subclasses, and entry points."""

import pytest
import torch

import kernel_loader
from kernel_loader import KernelLoader, NoKernelError, _Extension
from kernel_loader.extensions import all_extensions
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.dispatch.toys import our_warnings, raising, toy, toy_class

X = torch.ones(2)
MINE = "flash_attention_mine"


def plain_attention(q, k, v):
    return textbook(q, k, v)


def colossalai_attention(
    q,
    k,
    v,
    seq_len_info_q=None,
    seq_len_info_kv=None,
    origin_attn_mask=None,
    dropout_p=0.0,
    scale=None,
    causal=False,
    padded=False,
):
    infos = seq_len_info_q, seq_len_info_kv
    return textbook(q, k, v, *infos, origin_attn_mask, scale=scale, causal=causal)


def attention_kernel(function, **members):
    toy(MINE, function, priority=100, **members)
    return KernelLoader().load("flash_attention")


def test_a_class_written_for_colossalai_serves_and_only_load_is_called(qkv):
    @KernelLoader.register_extension
    class MyAttention(_Extension):
        def __init__(self):
            super().__init__(name=MINE, support_aot=False, support_jit=False, priority=100)

        def is_hardware_available(self):
            return True

        def assert_hardware_compatible(self):
            pass

        build_aot = build_jit = raising(AssertionError("built"))

        def load(self):
            return colossalai_attention

    assert MyAttention().name == MINE
    kernel = KernelLoader(strict=True).load("flash_attention")
    assert kernel.select(*qkv, causal=True, scale=0.5) == MINE
    assert torch.equal(kernel(*qkv, causal=True, scale=0.5), textbook(*qkv, causal=True, scale=0.5))


@pytest.mark.parametrize("method", ["is_hardware_available", "is_available"])
def test_either_name_of_the_hardware_probe_works(method):
    extension = toy("toy_absent", **{method: lambda self: False})()
    assert not extension.is_available()
    assert not extension.is_hardware_available()
    with pytest.raises(NoKernelError, match="hardware is not available"):
        KernelLoader().load("toy")


@pytest.mark.parametrize("method", ["assert_hardware_compatible", "assert_compatible"])
def test_either_name_of_the_compatibility_check_works(method):
    extension = toy("toy_old", **{method: raising(AssertionError("too old"))})()
    for check in (extension.assert_compatible, extension.assert_hardware_compatible):
        with pytest.raises(AssertionError, match="too old"):
            check()
    with pytest.raises(NoKernelError, match="too old"):
        KernelLoader().load("toy")


@pytest.mark.parametrize("probe", ["is_hardware_available", "is_available"])
@pytest.mark.parametrize("check", ["assert_hardware_compatible", "assert_compatible"])
def test_probes_may_call_their_base_class(probe, check):
    calling_up = {
        name: lambda self, n=name: getattr(_Extension, n)(self) for name in (probe, check)
    }
    toy("toy_polite", **calling_up)
    assert KernelLoader(strict=True).load("toy")(X) == "toy_polite"


def test_names_and_priorities_of_the_contract():
    assert kernel_loader.Extension is _Extension
    assert _Extension(name="toy_x", support_aot=False, support_jit=False).priority == 1
    for extension in (kind() for kind in all_extensions()):
        assert extension.name.startswith(f"{extension.op}_")
        assert 0 <= extension.priority < 100
        assert (extension.priority == 0) == extension.name.endswith("_reference")


def test_registering_a_name_again_replaces_the_earlier_class():
    toy("toy_one", lambda x: "first")
    earlier = KernelLoader().load("toy")
    toy("toy_one", lambda x: "second")
    assert (earlier(X), KernelLoader().load("toy")(X)) == ("first", "second")


def test_a_built_in_can_be_replaced(qkv):
    replacement = toy("flash_attention_sdpa", plain_attention)
    KernelLoader(prefer=["*_sdpa"]).load("flash_attention")(*qkv)
    assert replacement.loads == 1


def test_the_op_is_the_attribute_else_the_longest_op_that_starts_the_name():
    toy("toy_plain")
    toy("anything", op="toy_long")
    KernelLoader.register_extension(toy_class("toy_long_guess", priority=5))
    KernelLoader.register_extension(toy_class("toy_longer", priority=3))
    KernelLoader.register_extension(toy_class("toy_long_stated", op="toy", priority=2))
    assert KernelLoader().load("toy_long")(X) == "toy_long_guess"
    assert KernelLoader().load("toy")(X) == "toy_longer"
    assert KernelLoader(disable="toy_longer").load("toy")(X) == "toy_long_stated"


def test_one_with_no_op_loads_by_its_name():
    toy("solitary")
    assert KernelLoader().load("solitary")(X, option=1) == "solitary"


@pytest.mark.parametrize(
    ("extension", "error", "message"),
    [
        (toy_class("flash_attention"), ValueError, "an op's name"),
        (toy_class("same", op="same"), ValueError, "an op's name"),
        (toy_class("x", op="flash_attention_sdpa"), ValueError, "an extension's name"),
        (toy_class(""), ValueError, "no name"),
        (toy_class("toy_x", priority="high"), TypeError, "priority"),
        (toy_class("toy_x", devices="cpu"), TypeError, "devices"),
        (toy_class("toy_x", dtypes=(torch.float32,)), TypeError, "dtypes"),
        (object, TypeError, "_Extension"),
        (plain_attention, TypeError, "_Extension"),
    ],
)
def test_a_bad_class_is_refused_and_changes_nothing(registry, extension, error, message):
    before = registry.all_extensions()
    with pytest.raises(error, match=message):
        KernelLoader.register_extension(extension)
    assert registry.all_extensions() == before


@pytest.mark.parametrize(
    "option",
    [
        {"causal": True},
        {"scale": 0.0},
        {"window": (1, 1)},
        {"dropout_p": 0.5},
        {"return_lse": True},
        {"attn_mask": torch.ones(9, dtype=torch.bool)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_the_callable_lacks_goes_to_the_next_extension(qkv, option):
    kernel = attention_kernel(plain_attention)
    assert kernel.select(*qkv, causal=None, window=(-1, None), softcap=0, padded=True) == MINE
    assert kernel.select(*qkv, **option) != MINE
    assert f"does not take {next(iter(option))}" in kernel.explain(*qkv, **option)


@pytest.mark.parametrize("given", ["attn_mask", "origin_attn_mask"])
@pytest.mark.parametrize("function", [colossalai_attention, textbook])
def test_the_mask_goes_under_the_name_that_the_callable_has(qkv, function, given):
    mask = torch.arange(9) < 4
    kernel = attention_kernel(function)
    assert kernel.select(*qkv, **{given: mask}) == MINE
    assert torch.equal(kernel(*qkv, **{given: mask}), textbook(*qkv, attn_mask=mask))


def test_declared_limits_are_obeyed(qkv):
    kernel = attention_kernel(textbook, head_dims=(8,), features=("causal",))
    assert kernel.select(*qkv, causal=True) == MINE
    assert kernel.select(*qkv, softcap=2.0) != MINE
    assert kernel.select(*(x[..., :4] for x in qkv)) != MINE
    assert kernel.select(qkv[0].requires_grad_(), *qkv[1:]) != MINE
    with torch.no_grad():
        assert kernel.select(*qkv) == MINE


def test_a_wrong_one_is_never_silently_wrong_unless_the_check_is_off(qkv, monkeypatch):
    with our_warnings() as warned:
        out = attention_kernel(lambda q, k, v: textbook(q, k, v, scale=1.0))(*qkv)
    torch.testing.assert_close(out, textbook(*qkv))
    assert ["self-check" in str(warning.message) for warning in warned] == [True]
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "0")
    assert KernelLoader().load("flash_attention").select(*qkv) == MINE


def test_a_loader_subclass_picks_from_its_list_and_returns_the_callable_as_it_is():
    module = object()

    class MyLoader(KernelLoader):
        REGISTRY = [  # noqa: RUF012
            toy_class("slow", plain_attention),
            toy_class("fast", module, priority=2),
            toy_class("absent", priority=3, is_available=lambda self: False),
        ]

    assert MyLoader().load() is module
    assert MyLoader().load("slow") is MyLoader().load(ext_name="slow") is plain_attention
    assert MyLoader(disable=["fast"]).load() is plain_attention
    with pytest.raises(NoKernelError, match="absent"):
        MyLoader().load("absent")
    with pytest.raises(ValueError, match="did you mean fast"):
        MyLoader().load("fst")


def test_registering_on_a_subclass_stays_in_its_list():
    class MyLoader(KernelLoader):
        REGISTRY = []  # noqa: RUF012

        def __init__(self):  # ColossalAI's base class has nothing to call
            pass

    with pytest.raises(NoKernelError):
        MyLoader().load()
    MyLoader.register_extension(toy_class("own", lambda: "first", priority=2))
    MyLoader.register_extension(toy_class("own", lambda: "second"))
    assert MyLoader().load()() == "second"
    assert KernelLoader.REGISTRY == []
    with pytest.raises(ValueError, match="neither an op nor an extension"):
        KernelLoader().load("own")


PLUGIN = """
from kernel_loader import KernelLoader
from tests.dispatch.toys import toy_class

Single = toy_class("gadget_single", op="gadget", priority=4)
SEVERAL = [toy_class("gadget_listed", op="gadget", priority=3)]
EXTENSIONS = (toy_class("gadget_exported", op="gadget", priority=2),)
KernelLoader.register_extension(toy_class("gadget_decorated", op="gadget"))
"""


@pytest.fixture
def install(registry, tmp_path, monkeypatch):
    """Puts a distribution with one module and these entry points on the path."""

    def install(source, *targets):
        module = f"plugin_{tmp_path.name}"
        (tmp_path / f"{module}.py").write_text(source)
        metadata = tmp_path / "gadgets-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: gadgets\nVersion: 1.0\n")
        entries = [f"entry{i} = {module}{target}" for i, target in enumerate(targets)]
        (metadata / "entry_points.txt").write_text(
            "\n".join(["[kernel_loader.extensions]", *entries])
        )
        monkeypatch.syspath_prepend(tmp_path)
        for name, fresh in vars(type(registry)()).items():
            monkeypatch.setattr(registry, name, fresh)

    return install


def test_entry_points_bring_a_new_op(install):
    install(PLUGIN, ":Single", ":SEVERAL", "")
    names = [line.split()[0] for line in KernelLoader().load("gadget").explain(X).splitlines()[1:]]
    assert names == ["gadget_single", "gadget_listed", "gadget_exported", "gadget_decorated"]


def test_what_the_user_registered_beats_a_plugin_that_is_read_later(install):
    install(PLUGIN, ":Single")
    toy("gadget_single", lambda x: "the user's", op="gadget", priority=9)
    assert KernelLoader().load("gadget")(X) == "the user's"


@pytest.mark.parametrize("source", ["import absent_vendor", "raise SystemExit('absent_vendor')"])
def test_a_broken_plugin_stops_nothing_and_is_named_when_its_op_is_missed(install, qkv, source):
    install(source, ":Single")
    with our_warnings():
        assert KernelLoader().load("flash_attention_sdpa")(*qkv).shape == qkv[0].shape
        with pytest.raises(ValueError, match=r"entry0 failed to load.*absent_vendor"):
            KernelLoader().load("gadget")


def test_a_plugin_may_load_a_kernel_while_it_is_imported(install):
    install(f"{PLUGIN}\nKernelLoader().load('flash_attention_reference')", ":Single")
    assert KernelLoader().load("gadget")(X) == "gadget_single"
