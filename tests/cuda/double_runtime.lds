libcudart.so.13 { global: *; };
