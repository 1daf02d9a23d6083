"""What thunder_ext raises and warns."""


class ThunderExtError(RuntimeError):
    """The base of every error below.

    A missing backward or a second `backward()` raises a plain `RuntimeError`, as in eager. Misusing `explain` or an
    assertion raises `TypeError` or `ValueError`.
    """


class RegistrationError(ThunderExtError):
    """An op cannot be registered as asked. The registry is unchanged."""


class OptionError(RegistrationError, ValueError):
    """An option is unknown, or has a value that it cannot take."""


class TranslationError(ThunderExtError):
    """A translator, checker or reference raised, or returned something other than what the op returns."""


class UnsupportedCallError(ThunderExtError):
    """A call cannot be given eager's meaning inside a trace."""


class CompilationError(ThunderExtError):
    """nvFuser failed on a region under the strict setting, or an op in `Plugin(require=...)` did not fuse."""


class ExportError(ThunderExtError):
    """A model cannot become a package that C++ can run, or the package differs from eager. No file was written."""


class DerivationError(ThunderExtError):
    """What a launcher's Triton kernels compute cannot be proven."""


class FallbackWarning(UserWarning):
    """Something that was meant to fuse runs unfused."""


def brief(error: BaseException) -> str:
    """The error's type and message on one line, without the C++ frames that torch and nvFuser append."""
    message = str(error).split("Exception raised from")[0].split("frame #0")[0]
    message = " ".join(message.split())
    return f"{type(error).__name__}: {message[:500]}{'...' if len(message) > 500 else ''}"
