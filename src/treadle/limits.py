"""Types for a config's whole numbers. Their limits lie far past any real job, and catch a slip at once."""

from typing import Annotated

from pydantic import Field

Size = Annotated[int, Field(gt=0, le=2**24)]
"""An array's dimension, or a number of devices."""
Count = Annotated[int, Field(gt=0, le=2**14)]
"""A number of things that Python handles one by one, such as layers."""
