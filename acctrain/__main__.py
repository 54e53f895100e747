from acctrain.cli import main

raise SystemExit(main())
