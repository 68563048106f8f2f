"""From a request to its reply: options, the scheduler, and the compiled programs that it runs."""
