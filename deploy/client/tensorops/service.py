from tensorops.light import FullPackageNeeded

raise FullPackageNeeded("tensorops.service")
