"""What Python runs first in each process of the other side."""
