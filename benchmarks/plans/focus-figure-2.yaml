# FOCUS-SFOD's Figure 2: the teacher's scores after each epoch, which is 2,975 steps.
needs: cityscapes and foggy_cityscapes
cost: About 32 GPU hours for 4 runs.
shared:
  irg: &irg {arch: frcnn-r50-c4, train: {short_side: 600}, settings: {protocol: voc07}, seeds: [0, 1, 2], baseline: irg, by_class: true}
methods:
  clean: {method: irg, clean: true}
  paerl: {method: irg, paerl: true}
studies:
  - <<: *irg
    name: curves-foggy
    recipe: cityscapes-to-foggy
    seeds: [0]
    methods: [irg, clean, paerl, focus]
    adapt: {val_every: 2975}
