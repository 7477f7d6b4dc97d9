"""The stored format, and what the loader concludes from given times."""

import json
import runpy
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_loader import KernelLoader
from kernel_loader._dispatch.tuning import source, store
from kernel_loader._dispatch.tuning.evidence import Entrant, Evidence, Measurement
from kernel_loader.op_builder.spec import short_digest

OURS, SDPA = "flash_attention_cpu", "flash_attention_sdpa"
QKV = [torch.ones(1, 300, 1, 8)] * 3
MACHINE = {"cpu": "Some CPU", "isa": "avx2", "torch": "2.13.0"}
NAME_IN_0_1 = "14a6df93cb432b1579c4.json"

# Users have files like this one. Every later release must go on reading it.
FORMAT_1 = """{
  "format": 1,
  "machine": {"cpu": "Some CPU", "isa": "avx2", "kernel_loader": "0.1.0", "torch": "2.13.0"},
  "packages": {"since-uninstalled": "1.0"},
  "measurements": [
    {
      "op": "flash_attention", "device": "cpu", "dtype": "float32", "size": "long",
      "features": ["causal"], "sample": "a long call",
      "entrants": [
        {"extension": "flash_attention_cpu", "seconds": 0.004, "heavy": false, "rejected": null},
        {"extension": "flash_attention_sdpa", "seconds": 0.002, "heavy": false, "rejected": null},
        {"extension": "flash_attention_x", "seconds": null, "heavy": false, "rejected": "is off"}
      ]
    }
  ]
}"""

BACKEND = """
from kernel_loader import _CppExtension
class Mine(_CppExtension):
    def sources_files(self): return ["kernel.cpp"]
"""


@pytest.fixture
def file(monkeypatch, tmp_path, registry):
    monkeypatch.setenv("KERNEL_LOADER_TUNING", "1")
    monkeypatch.setattr(store, "cache_folder", lambda: str(tmp_path))
    monkeypatch.setattr(store, "machine_key", lambda: MACHINE)
    path = Path(store.own_path())
    path.parent.mkdir()
    return path


@pytest.mark.filterwarnings("error")
def test_format_1_is_read_and_followed(file):
    file.with_name(NAME_IN_0_1).write_text(FORMAT_1)
    file.with_name("newer.json").write_text(FORMAT_1.replace("Some CPU", "Another CPU"))
    kernel = KernelLoader().load("flash_attention")
    assert kernel.select(*QKV, causal=True) == SDPA
    assert "measured 2.00 ms on a long call" in kernel.explain(*QKV, causal=True)
    assert kernel.select(*QKV, causal=True, window=(9, 0)) == OURS


def test_a_file_of_0_1_is_carried_on_with_digests_until_it_is_forgotten(file, registry):
    (old := file.with_name(NAME_IN_0_1)).write_text(FORMAT_1)
    store.save([], [])

    want = json.loads(FORMAT_1) | {"machine": MACHINE, "packages": {}}
    for entrant in want["measurements"][0]["entrants"]:
        extension = registry.find(entrant["extension"])
        entrant["source"] = extension and source.source_digest(extension)
    assert (json.loads(file.read_text()), old.read_text()) == (want, FORMAT_1)
    assert store.forget() == [str(file), str(old)]
    assert store.find().path is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("changed", "winner"), [(SDPA, OURS), ("flash_attention_xla", SDPA)])
def test_only_the_times_of_a_backend_that_changed_are_dropped(file, monkeypatch, changed, winner):
    file.write_text(FORMAT_1.replace("flash_attention_x", "flash_attention_xla"))
    store.save([], [])
    monkeypatch.setattr(
        store, "source_digest", lambda e: "new" if e.name == changed else source.source_digest(e)
    )

    kernel = KernelLoader().load("flash_attention")
    assert kernel.select(*QKV, causal=True) == winner
    assert "measured 4.00 ms" in kernel.explain(*QKV, causal=True)
    assert f"so tune again: {changed}" in " ".join(KernelLoader().report().split())


def test_each_backend_of_an_op_has_a_digest_of_its_own(registry):
    for op in registry.ops():
        digests = [source.source_digest(extension) for extension in registry.extensions(op)]
        assert len({*digests, None, short_digest()}) == len(digests) + 2, op


def test_a_digest_follows_code_but_not_its_comments_or_its_place(tmp_path, monkeypatch):
    def digest(folder, python="SIZE = 1", header="int size = 1;"):
        (home := tmp_path / folder).mkdir()
        (home / f"{folder}.h").write_text(header)
        (home / "kernel.cpp").write_text(f'#include "{folder}.h"\n#include <kernel_loader.h>')
        (home / "backend.py").write_text(f"{python}\n{BACKEND}")
        module = types.ModuleType(folder)
        vars(module).update(runpy.run_path(str(home / "backend.py"), run_name=folder))
        monkeypatch.setitem(sys.modules, folder, module)
        return source.source_digest(module.Mine())

    first = digest("first")
    assert first == digest("moved", '"""Why."""\nimport os\nSIZE=1  # one', "int size=1; // one")
    assert len({first, digest("longer", "SIZE = 2"), digest("wider", header="int size = 2;")}) == 3


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"format": 1', '"format": 2', "its format is 2"),
        ("Some CPU", "Another CPU", "with cpu Another CPU, not Some CPU"),
        ("2.13.0", "2.6.0", "with torch 2.6.0, not 2.13.0"),
        ("since-uninstalled", "einops", "with einops 1.0"),
        (FORMAT_1, FORMAT_1[:200], "damaged"),
        (FORMAT_1, "", "damaged"),
        (FORMAT_1, "[]", "damaged"),
        (FORMAT_1, "[" * 100_000, "damaged"),
        ('{"since-uninstalled": "1.0"}', "[1]", "damaged"),
        ("0.002", "-1", "damaged"),
        ("0.002", "NaN", "damaged"),
        ("0.002", '"fast"', "damaged"),
        ("0.002", "null", "damaged"),
        ('["causal"]', '"causal"', "damaged"),
        ('"entrants"', '"others"', "damaged"),
        ('"heavy"', '"source": 1, "heavy"', "damaged"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unusable_file_is_ignored_with_one_warning_and_left_alone(file, old, new, reason):
    file.write_text(text := FORMAT_1.replace(old, new))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert (
                KernelLoader(strict=True).load("flash_attention").select(*QKV, causal=True) == OURS
            )
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert reason in store.find().problem
    assert (list(file.parent.iterdir()), file.read_text()) == ([file], text)


def test_machines_that_share_a_cache_keep_a_file_each(file, monkeypatch):
    file.write_text(FORMAT_1)
    with monkeypatch.context() as patch:
        patch.setattr(store, "machine_key", lambda: MACHINE | {"cpu": "Another CPU"})
        with pytest.warns(UserWarning, match="measured with cpu Some CPU"):
            KernelLoader().load("flash_attention")
        assert "Some CPU" in KernelLoader().report(as_dict=True)["tuning"]["ignored"]
        store.save([], [])
        assert store.find().problem is None
    assert file.read_text() == FORMAT_1
    assert len(store.find().tuning.measurements) == 1


def race(size, features, a, b, heavy=""):
    entrants = tuple(Entrant(name, time, name in heavy) for name, time in (("a", a), ("b", b)))
    return Measurement("op", "cpu", "float32", size, tuple(features.split()), "sample", entrants)


B_WINS, A_WINS = (2.0, 1.0), (1.0, 2.0)
MIXED = [race("short", "", *B_WINS), race("long", "", *A_WINS)]
UNANIMOUS = [race("short", "causal", *B_WINS), race("long", "gqa", *B_WINS)]


@pytest.mark.parametrize(
    ("measurements", "size", "features", "winner"),
    [
        pytest.param(MIXED, "short", "", "b", id="its own class decides"),
        pytest.param(MIXED, "long", "", "a", id="another class does not"),
        pytest.param(MIXED, None, "", "a", id="an unknown size needs every class"),
        pytest.param(UNANIMOUS, None, "causal", "b", id="an unknown size, all agreeing"),
        pytest.param(UNANIMOUS, "long", "causal gqa", "b", id="tried features, newly combined"),
        pytest.param(
            [*UNANIMOUS, MIXED[1]._replace(entrants=(Entrant("b", 1.0), Entrant("c", 1.0)))],
            *("long", "", "b"),
            id="they never met in its class",
        ),
        pytest.param(UNANIMOUS, "long", "window", "a", id="an untried feature"),
        pytest.param([race("long", "", 1.05, 1.0)], "long", "", "a", id="within the noise"),
        pytest.param([race("long", "", 9, 1), MIXED[1]], "long", "", "a", id="one sample lost"),
        pytest.param([race("long", "", *B_WINS, "b")], "long", "", "a", id="heavy"),
        pytest.param([race("long", "", *B_WINS, "ab")], "long", "", "b", id="both heavy"),
        pytest.param(
            [race("long", "", *B_WINS, "b"), UNANIMOUS[1]], "long", "gqa", "a", id="heavy on less"
        ),
        pytest.param(
            [race("long", "window", *B_WINS, "b"), UNANIMOUS[1]],
            "long",
            "gqa",
            "b",
            id="heavy elsewhere",
        ),
    ],
)
def test_who_wins(measurements, size, features, winner):
    assert Evidence(measurements, size, features.split()).order(["a", "b"])[0] == winner


TIMES, SIZES = st.floats(1e-6, 10), st.sampled_from(["short", "long", None])
FEATURES = st.sampled_from(["", "causal", "causal gqa"])
RACES = st.builds(race, SIZES, FEATURES, TIMES, TIMES, st.sampled_from(["", "a", "b"]))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(RACES, max_size=6), SIZES, FEATURES, st.permutations(["a", "b", "new"]))
def test_times_only_reorder_and_never_displace_what_was_not_timed(races, size, features, names):
    evidence = Evidence(races, size, features.split())
    order = evidence.order(names)
    assert sorted(order) == sorted(names)
    assert evidence.order(order) == order
    assert names[0] != "new" or order[0] == "new"
