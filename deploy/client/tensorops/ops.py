from tensorops.light import FullPackageNeeded

raise FullPackageNeeded("tensorops.ops, which computes in process,")
