"""Reaching the far end of a huge tensor, which the interpreter would take hours to."""


def run_only_the_last_program(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    run = InterpretedFunction.run

    def run_the_last(self, *args, grid, **options):
        last = grid[0] - 1, 0, 0
        monkeypatch.setattr(
            InterpreterBuilder, "set_grid_idx", lambda self, *_: setattr(self, "grid_idx", last)
        )
        run(self, *args, grid=(1,), **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_the_last)
