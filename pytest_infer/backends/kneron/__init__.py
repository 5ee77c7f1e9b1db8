"""Backend `kneron`, which compiles and simulates with Kneron's toolchain."""
