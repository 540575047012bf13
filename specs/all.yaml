# The whole paper. Work that its tables and figures share runs once.
include:
  - table1.yaml
  - table2.yaml
  - table3.yaml
  - tableA1.yaml
  - tableA2.yaml
  - tableA3.yaml
  - tableA4.yaml
  - tableA5.yaml
  - tableA6.yaml
  - tableA7.yaml
  - tableA8.yaml
  - tableA9.yaml
  - figure1.yaml
  - figure3.yaml
  - figureA2.yaml
  - figureA3.yaml
  - figureA4.yaml
