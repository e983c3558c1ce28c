from tests.backend.conftest import cleanup, device, probe, pytest_pyfunc_call, serve
from tests.checkpoint.conftest import no_settings, refused, run_command

__all__ = [
    "cleanup",
    "device",
    "no_settings",
    "probe",
    "pytest_pyfunc_call",
    "refused",
    "run_command",
    "serve",
]
