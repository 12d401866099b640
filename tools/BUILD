# Build macros and developer scripts.
