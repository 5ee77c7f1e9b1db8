"""The other side of `--infer-against`: a checkout of a commit, and what its own tests measure."""
