"""Runs the installed torch's own distributed tests against Shoal, on 3 ranks.

usage: run.py [--backend gloo] [unittest's options, such as -k NAME]

The suite decides what to skip from the backend's name when it is imported. It is imported as
Gloo's, so that Shoal gets every test that Gloo does, and then pointed at the backend under test.
With --backend gloo, SHOAL_REPLACE_GLOO decides whether that is Gloo or Shoal.
"""

import argparse
import multiprocessing
import os
import sys
import unittest
from unittest import mock

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch._dynamo  # noqa: E402, F401 (here once, and not in every rank)
from torch.testing._internal import common_distributed  # noqa: E402

# The tests of subgroups ask for 8 ranks, but need only 3.
common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402


class LikeGloo(str):
    """A backend's name, for which the tests take the branches that they have for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")

    def __ne__(self, other):
        return not self == other


class Conformance(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def test_ddp_logging_data_cpu(self):
        # DDP logs the group's type, which torch takes from a fixed list. The test expects the
        # backend's name there, but a plug-in can only borrow a type, and Shoal borrows Gloo's.
        with mock.patch.object(suite.dist, "get_backend", return_value="gloo"):
            super().test_ddp_logging_data_cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="shoal")
    options, rest = parser.parse_known_args()
    if options.backend != "gloo":
        import shoal  # noqa: F401
    os.environ["BACKEND"] = options.backend
    suite.BACKEND = LikeGloo(options.backend)
    unittest.main(argv=[sys.argv[0], *rest], verbosity=2)


if __name__ == "__main__":
    main()
