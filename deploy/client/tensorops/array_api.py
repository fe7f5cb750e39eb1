from tensorops.light import FullPackageNeeded

raise FullPackageNeeded("tensorops.array_api, which has the lazy arrays,")
