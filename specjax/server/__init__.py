"""`specjax serve`: the OpenAI API, as a thin layer over the scheduler."""
