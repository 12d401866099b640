workspace(name = "shoal")

load("//third_party:repositories.bzl", "offline_rules", "shoal_dependencies")

offline_rules()

shoal_dependencies()
