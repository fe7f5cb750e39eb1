from tensorops.service.cli import main

raise SystemExit(main())
