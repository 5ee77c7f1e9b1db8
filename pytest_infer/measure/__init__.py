"""Takes measurements; never decides on them."""
