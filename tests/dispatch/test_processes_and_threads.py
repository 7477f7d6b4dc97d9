"""Importing the package; and saving, copying and sharing a loaded kernel."""

import copy
import ctypes
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernel_loader
from kernel_loader import KernelLoader
from kernel_loader.extensions import all_extensions
from tests.dispatch.toys import our_warnings, raising, run_python, toy
from tests.support.build_project import REAL_CXX

X = torch.ones(2)
VENDORS = {
    "flash_attn",
    "xformers",
    "triton",
    "torch_npu",
    "torch_xla",
    "transformers",
    "diffusers",
}


def together(function, count=8):
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return function(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_importing_does_nothing_else(tmp_path):
    home, vendors = tmp_path / "home", tmp_path / "vendors"
    home.mkdir()
    vendors.mkdir()
    for name in VENDORS - {"triton"}:  # torch itself looks for triton
        (vendors / f"{name}.py").write_text(f"print('imported {name}')")
    code = """
        import sys, threading
        import kernel_loader
        assert "torch" not in sys.modules
        import torch
        events = []
        watched = ("subprocess.Popen", "os.system", "os.fork", "socket.connect", "ctypes.dlopen")
        sys.addaudithook(lambda event, args: event in watched and events.append((event, args)))
        from kernel_loader import *
        KernelLoader()
        assert not events, events
        assert not torch.cuda.is_initialized() and threading.active_count() == 1
        assert "torch._dynamo" not in sys.modules
    """
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "KERNEL_LOADER_CACHE"), str(home))
    result = run_python(code, path=[vendors], cwd=home, **folders)
    assert (result.stdout, result.stderr) == ("", "")
    assert list(home.iterdir()) == []


def test_extensions_are_listed_with_the_standard_library_alone():
    code = """
        import importlib.util
        assert importlib.util.find_spec("torch") is None
        from kernel_loader import _CppExtension, _CudaExtension, _Extension, _TritonExtension
        from kernel_loader.extensions import all_extensions
        print(*(kind().name for kind in all_extensions()))
    """
    assert run_python(code, "-S").stdout.split() == [kind().name for kind in all_extensions()]


def test_every_public_name_exists_and_no_other_shows():
    assert all(getattr(kernel_loader, name) for name in kernel_loader.__all__)
    assert set(kernel_loader.__all__) <= set(dir(kernel_loader))
    with pytest.raises(AttributeError, match="KernelLoder"):
        _ = kernel_loader.KernelLoder


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda kernel: pickle.loads(pickle.dumps(kernel))]
)
def test_a_copy_keeps_the_name_and_settings(clone):
    toy("toy_a", priority=3)
    toy("toy_b", priority=2)
    toy("toy_c")
    assert clone(KernelLoader().load("toy"))(X) == "toy_a"
    assert clone(KernelLoader().load("toy_c"))(X) == "toy_c"
    assert clone(KernelLoader(prefer=["toy_c"]).load("toy"))(X) == "toy_c"
    assert clone(KernelLoader(disable=["toy_a"]).load("toy"))(X) == "toy_b"


def test_a_saved_model_chooses_again_where_it_is_loaded(qkv, tmp_path):
    model = torch.nn.Module()
    model.attention = KernelLoader().load("flash_attention")
    model.named = KernelLoader().load("flash_attention_cpu")
    assert model.attention.select(*qkv) == "flash_attention_cpu"
    torch.save((model, qkv, model.attention(*qkv)), tmp_path / "model.pt")
    code = """
        import torch
        model, qkv, out = torch.load("model.pt", weights_only=False)
        assert torch.equal(model.named(*qkv), out)
        torch.testing.assert_close(model.attention(*qkv), out)
        print(model.attention.select(*qkv))
    """
    result = run_python(code, cwd=tmp_path, KERNEL_LOADER_DISABLE="*_cpu")
    assert result.stdout.split() == ["flash_attention_sdpa"]


def test_a_pickle_from_the_first_release_loads(qkv):
    saved = b"ckernel_loader._loader\n_restore\n(Vflash_attention\n(V*_sdpa\ntNNtR."
    assert pickle.loads(saved).select(*qkv) == "flash_attention_sdpa"


def test_racing_first_calls_load_once_and_warn_once():
    def slow_load(self):
        loads.append(self)
        threading.Event().wait(0.05)  # lets the other threads arrive
        return lambda x: "toy_spare"

    loads = []
    toy("toy_half", priority=3, dtypes=("float16",))
    toy("toy_broken", priority=2, load=raising(ImportError("no")))
    toy("toy_spare", load=slow_load)
    kernel = KernelLoader().load("toy")
    with our_warnings() as warned:
        assert together(lambda _: kernel(X)) == ["toy_spare"] * 8
    assert (len(loads), len(warned)) == (1, 1)


def test_threads_load_and_call_attention_each_in_their_own_mode(qkv):
    shared = KernelLoader().load("flash_attention")

    def attend(index):
        kernel = shared if index % 2 else KernelLoader().load("flash_attention")
        q = (qkv[0] + index).requires_grad_()
        with torch.autocast("cpu", enabled=index % 3 == 0), torch.set_grad_enabled(index < 4):
            outputs = [kernel(q, *qkv[1:], causal=index > 1) for _ in range(5)]
        return [*outputs, *(torch.autograd.grad(outputs[0].sum(), q) if index < 4 else ())]

    torch.testing.assert_close(together(attend), [attend(i) for i in range(8)], rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs LD_PRELOAD")
def test_kernels_use_a_preloaded_openmp_as_torch_does(tmp_path):
    if not hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel"):
        pytest.skip("this torch has no OpenMP")
    library, source = tmp_path / "stand_in.so", tmp_path / "stand_in.cpp"
    source.write_text("""extern "C" {
        int regions;
        void GOMP_parallel(void (*body)(void*), void* data) { ++regions, body(data); }
    }""")
    subprocess.run([REAL_CXX, "-shared", "-fPIC", source, "-o", library], check=True)
    code = f"""
        import ctypes, torch
        from kernel_loader import KernelLoader

        regions = ctypes.c_int.in_dll(ctypes.CDLL("{library}"), "regions")
        norm, x = KernelLoader().load("rms_norm_cpu"), torch.full((512, 1024), 2.0)
        torch.set_num_threads(2)
        before = regions.value
        out = norm(x, eps=0.0)
        assert regions.value == before + 1
        torch.set_num_threads(1)
        assert out.eq(1).all()
    """
    run_python(code, LD_PRELOAD=str(library))


def test_a_child_forked_after_torch_started_its_threads_can_load_and_train():
    if not hasattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all"):
        pytest.skip("this torch's thread pool cannot be ended before a fork")
    code = """
        import multiprocessing
        import torch
        from kernel_loader import KernelLoader, SeqLenInfo

        torch.set_num_threads(2)
        attention = KernelLoader().load("flash_attention_cpu")
        x = torch.randn(2, 256, 4, 64).bfloat16().requires_grad_()

        def train():
            out = attention(x, x, x, SeqLenInfo.from_lengths([256, 77]))
            return torch.autograd.grad(out.sum(), x)[0]

        def child(generations):
            assert torch.equal(train(), want) and torch.get_num_threads() == 2
            norms = [KernelLoader().load(f"rms_norm_{name}") for name in ("cpu", "reference")]
            torch.testing.assert_close(*(norm(x) for norm in norms))
            if generations:
                fork(generations - 1)

        def fork(generations):
            process = multiprocessing.get_context("fork").Process(target=child, args=[generations])
            process.start()
            process.join(200 * (generations + 1))
            process.kill()
            assert process.exitcode == 0

        want = train()
        fork(1)
        assert torch.equal(train(), want)
    """
    run_python(code)
