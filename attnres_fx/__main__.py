from attnres_fx.cli import main

raise SystemExit(main())
