"""`specjax doctor`: checks the kernels at a model's shapes, and times it against the bandwidth."""
