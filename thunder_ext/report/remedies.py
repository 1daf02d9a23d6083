"""What to do about each reason for not fusing."""

from __future__ import annotations

import re

# The first pattern that a reason matches gives its remedy.
_REMEDIES = {
    r"^its result is never used": "Nothing is lost. Use the result, or delete the call.",
    r"^tuning found it faster": "Nothing is lost. To fuse it all the same, turn tuning off.",
    r"^nvFuser failed": "Have a checker decline such calls. Compile with the strict setting to get the error itself.",
    r"^nvFuser is not among": "Add nvFuser to the executors, or pass Plugin().executors(), which holds the defaults.",
    r"^nvFuser (is built|has no wheel|cannot be imported)": "`python -m thunder_ext` says what this machine lacks.",
    r"^nvFuser's pass left": "Unset NVFUSER_OPTIMIZATION_FUEL, and list no executor that takes the op before nvFuser.",
    r"^it is not registered": "Call thunder_ext.register(op, reference=...), or compile with thunder_ext.Plugin().",
    r"^Dynamo (runs|stops)": "Remove that graph break, or move the call out of the loop or block that holds it.",
    r"^the shape of its result": "Have the op return a padded tensor and a count.",
    r"^it is called inside|^it is under one of": "Call the op outside that function or transform.",
    r"^it takes a tensor subclass": "Pass plain tensors, such as a DTensor's to_local().",
    r"^it has been traced as often": "Keep the call's layouts and plain arguments from changing.",
    r"^a (trace cannot hold|write near)|^it (writes a tensor that|is near a write)": (
        "Write to a clone, or use a form of the op that returns its results."
    ),
    r"^it has no translator": "Say what it computes: register it with reference=..., or with a family of translators.",
    r"^it runs on the CPU": "Move the tensors to a GPU. With none, use explain(fn, *args) or testing.simulate(fn).",
    r"and nvFuser runs on CUDA$|on different GPUs$": "Put all of the call's tensors on one GPU.",
    r"^it is a random op|^its \w+ draws random": "Draw the random numbers outside the op, and pass them in.",
    r"^it (has a side effect|computes no tensor)": "Move the work that could fuse into an op of its own.",
    r"^it returns a view": "Take the view outside the op, with torch's own functions, which fuse.",
    r"number that depends on the data$": "Pass or return that number as a tensor with no dimensions.",
    r"nvFuser's limit is \d+ dimensions$": "Merge some dimensions with reshape before the call.",
    r"which nvFuser cannot hold$": "Use a dtype that nvFuser has for that tensor, or leave the call unfused.",
    r"has no parameter for it$": "Give the function that parameter, or leave the argument at its default.",
    r"^its reference ": "Write that step of the reference with other torch functions, or write a translator.",
    r"binding": "Register the op with a reference that matches the installed version.",
    r"^it writes .* aliased with": "Pass tensors that share no memory, such as a clone.",
    r"^it writes .* a strided destination": "Pass a contiguous destination, or use a form of the op that returns it.",
    r"^it writes .* would race": "Use a form of the op that returns its result, or write into a new tensor.",
    r"^a gradient is needed": 'Register it with backward="fused", or run it under torch.no_grad().',
}
_DECLINED = "Change the call to one that its translation takes, or register a reference that covers this one."


def remedy_for(reason: str | None) -> str | None:
    """Any reason that is not listed comes from a checker, in its author's words."""
    if reason is None:
        return None
    return next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, reason)), _DECLINED)
