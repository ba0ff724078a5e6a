from tunequeue.cli import main

main()
