from shardtool_cli.main import main

main()
