"""Arrays on any device, and passes over their rows. It knows no statistics."""

# These register faster forms of the primitives.
from . import fused, native  # noqa: F401
