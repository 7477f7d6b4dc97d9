"""A pytest plugin for .ci/steps/oldest. It skips the tests that need something newer."""

import re

import pytest

_MISSING = re.compile(r"ModuleNotFoundError: No module named .(transformers|peft)\b")
_NO_LISTS = "the float64 formula calls tolist(), which torch 2.6 cannot do under jvp"
_SKIPPED = {
    "::test_jvp[moe_dispatch]": _NO_LISTS,
    "::test_jvp[paged_attention]": _NO_LISTS,
    "[flash_attention_cpu-avx2-large_scores_one_query-float32-forward]": (
        "the known exception of docs/loading.md: on Intel, torch 2.6 rounds luckily here"
    ),
    "::test_one_graph_serves_every_packing": (
        "torch 2.6 compiles a graph for each length of a frozen dataclass's list"
    ),
    "test_diffusers_attention.py::test_compiles_whole": (
        "torch 2.6 cannot trace diffusers 0.35's own version check"
    ),
    "::test_a_first_build_is_one_line_and_a_warm_load_only_reads": (
        "Python 3.10's platform module imports subprocess"
    ),
    "::test_a_child_forked_after_torch_started_its_threads_can_load_and_train": (
        "the OpenMP of conda-forge's torch forgets the thread count in a forked child"
    ),
}


def pytest_runtest_setup(item):
    for name, reason in _SKIPPED.items():
        if item.nodeid.endswith(name):
            pytest.skip(reason)


def _excused(report):
    if report.failed and _MISSING.search(report.longreprtext):
        report.outcome = "skipped"
        report.longrepr = (report.nodeid, 0, "Skipped: transformers needs Python 3.11")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _excused((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _excused((yield))
