# FOCUS-SFOD's Table 6. Its time and memory columns give Tables 10 and 11.
# The published figures use OV-SAM masks. For those, add --set prior=DIRECTORY; the recipes use Grounded SAM's.
needs: cityscapes and foggy_cityscapes, and sim10k
cost: About 8 GPU days for 24 runs, half of which are shared with Table 1.
shared:
  irg: &irg {arch: frcnn-r50-c4, train: {short_side: 600}, settings: {protocol: voc07}, seeds: [0, 1, 2], baseline: irg, by_class: true}
  all: &all {<<: *irg, methods: [irg, clean, paerl, focus]}
methods:
  clean: {method: irg, clean: true}
  paerl: {method: irg, paerl: true}
studies:
  - {<<: *all, name: irg-foggy, recipe: cityscapes-to-foggy, published: {irg: 37.0, clean: 37.8, paerl: 38.0, focus: 39.0}}
  - {<<: *all, name: irg-sim10k, recipe: sim10k-to-cityscapes, published: {irg: 45.9, clean: 47.5, paerl: 47.4, focus: 49.1}}
