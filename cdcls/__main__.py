from cdcls.cli import main

main()
