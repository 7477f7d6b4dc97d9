"""The report as text."""

from collections.abc import Iterator, Sequence

from kernel_loader._dispatch.report.facts import Facts
from kernel_loader._dispatch.text import painted, wrapped

_BUILD_WORDS = {"aot": "prebuilt", "cached": "cached", "jit": "to build", None: ""}
_CHANGES_SHOWN = 3


def render(facts: Facts, colour: bool = False) -> str:
    lines = [line for label, text in _overview(facts) for line in wrapped(f"{label:13}", text)]
    width = max((len(entry["name"]) for entry in facts["extensions"]), default=0)
    lines += ["", f"{'Extensions':{width + 2}}  priority  (* serves; others by rank)"]
    for op in facts["ops"]:
        lines.append(painted(op["name"], "bold" if colour else None))
        entries = [entry for entry in facts["extensions"] if entry["op"] == op["name"]]
        for entry in sorted(entries, key=lambda entry: entry["name"] != op["winner"]):
            if not entry["no_hardware"]:
                lines += _extension_lines(entry, entry["name"] == op["winner"], width, colour)
        if absent := [entry["name"] for entry in entries if entry["no_hardware"]]:
            lines.append(f"  no hardware here for {', '.join(absent)}")
        lines += tuning_lines(op["tuned"])
    if facts["problems"]:
        lines += ["", painted("Problems", "red" if colour else None)]
        lines += [line for problem in facts["problems"] for line in wrapped("  - ", problem)]
    return "\n".join(lines)


def tuning_lines(classes: Sequence[Facts]) -> list[str]:
    if not classes:
        return []
    changed = [c for c in classes if c["winner"] != c["by_priority"]]
    lines = [f"  tuned: measurement changes the winner in {len(changed)} of {len(classes)} classes"]
    for change in changed[:_CHANGES_SHOWN]:
        words = filter(
            None, (change["device"], change["dtype"], change["size"], *change["features"])
        )
        lines += wrapped("    ", f"{', '.join(words)}: {change['winner']} wins", 8)
        for name in (change["winner"], change["by_priority"]):
            lines += wrapped("      ", f"{name}: {change['times'][name]}", 8)
    if len(changed) > _CHANGES_SHOWN:
        lines.append(f"    and {len(changed) - _CHANGES_SHOWN} more, which `report --json` lists")
    return lines


def _overview(facts: Facts) -> Iterator[tuple[str, str]]:
    """A section that could not be read is left out, and is among the problems."""
    if versions := facts["versions"]:
        yield "Versions", f"kernel-loader {versions['kernel_loader']}, torch {versions['torch']}"
        yield "", f"Python {versions['python']}, {versions['system']}"
    if cpu := facts["cpu"]:
        yield "CPU", f"{cpu['name']}, {cpu['architecture']}, threads: {cpu['threads']}"
        yield (
            "",
            f"instruction set {cpu['isa'] or 'unknown'}, of {', '.join(cpu['supported_isas'])}",
        )
    if facts["devices"] is not None:
        devices = "\n".join(f"{device['device']} {device['name']}" for device in facts["devices"])
        yield "Devices", devices or "no accelerator"
    if compilers := facts["compilers"]:
        for label, found in (("C++", compilers["cxx"]), ("CUDA", compilers["nvcc"])):
            version = found and (found["version"] or "it does not answer --version")
            yield label, f"{found['command']}: {version}" if found else "no compiler found"
        yield "ninja", compilers["ninja"] or "not found"
    if cache := facts["cache"]:
        yield "Cache", f"{cache['folder']} {cache['problem'] or ''}"
    if tuning := facts["tuning"]:
        ignored = f" is ignored: {tuning['ignored']}" if tuning["ignored"] else ""
        yield (
            "Tuning",
            tuning["file"] + ignored if tuning["file"] else "none; ranking is by priority",
        )
        if outdated := tuning["outdated"]:
            yield "", f"changed since they were timed, so tune again: {', '.join(outdated)}"
    if environment := facts["environment"]:
        yield "Environment", "\n".join(f"{name}={value}" for name, value in environment.items())


def _extension_lines(entry: Facts, wins: bool, width: int, colour: bool) -> list[str]:
    state, tint = ("available", "green") if entry["available"] else ("unavailable", "yellow")
    if entry["disabled"]:
        state, tint = "disabled", "yellow"
    words = [painted(state, tint if colour else None), _BUILD_WORDS[entry["build"]]]
    start = f"{'*' if wins else ' '} {entry['name']:{width}}  {entry['priority']:8g}  "
    lines = [start + ", ".join(filter(None, words))]
    if entry["reason"]:
        lines += wrapped("      ", entry["reason"])
    if entry["fix"]:
        lines += wrapped("      fix: ", entry["fix"])
    return lines
