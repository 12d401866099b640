{ global: PyInit__C; local: *; };
