from groupwise.cli.main import main

raise SystemExit(main())
