exports_files(["WORKSPACE"])
