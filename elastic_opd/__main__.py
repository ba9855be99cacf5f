from elastic_opd.cli import main

main()
