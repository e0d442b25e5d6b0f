"""The check that `train` makes at start-up, on its own: each kernel's error and time, at a preset's shapes."""

import argparse

import jax

from benchmarks.step import WIDTH
from vmmoe_jax.config import load_config
from vmmoe_jax.training.autotune import races
from vmmoe_jax.training.sharding import device_mesh


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+")
    faults = 0
    for preset in parser.parse_args().presets:
        print(f"{preset} on {jax.devices()[0].device_kind}")
        config = load_config(preset)
        for key, results, _ in races(config, device_mesh(config), vector_width=WIDTH, domains=4):
            for name, result in results.items():
                print(f"  {key:10}{name:18} error {result.error:.1e}  {result}")
                faults += bool(result.fault)
    raise SystemExit("a kernel failed, or gave a wrong result" if faults else 0)


if __name__ == "__main__":
    main()
