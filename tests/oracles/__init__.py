"""Independent answers for the tests; nothing here shares code with dfgpu."""
