"""The toy dataset as a file, for the command line."""

import bench
import toys


@bench.register("toy-tiles")
class ToyTiles(bench.Dataset):
    info = toys.INFO

    def samples(self, root):
        return toys.samples()
