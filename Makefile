BAZEL ?= bazel
PYTHON ?= python3

.PHONY: extension
extension:
	SHOAL_PYTHON=$(PYTHON) $(BAZEL) build //backend/torch:_C.so
	install -D -m 755 bazel-bin/backend/torch/_C.so python/shoal/_C.so
