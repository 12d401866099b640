import sys
from pathlib import Path

# These tests share their helpers with those of the CPU.
sys.path.append(str(Path(__file__).parents[1] / "python"))
