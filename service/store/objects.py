from tensorops.service.jobs.storage import StoragePath as StoragePath
from tensorops.service.jobs.storage import own_storage as own_storage
