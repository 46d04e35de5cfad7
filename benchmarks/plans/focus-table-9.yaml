# FOCUS-SFOD's Table 9: PAERL without its weights and its entropy term is epsilon-softmax.
# The published figures use OV-SAM masks. For those, add --set prior=DIRECTORY; the recipes use Grounded SAM's.
needs: cityscapes and foggy_cityscapes
cost: About 4 GPU days for 12 runs, half of which are shared with Table 1.
shared:
  irg: &irg {arch: frcnn-r50-c4, train: {short_side: 600}, settings: {protocol: voc07}, seeds: [0, 1, 2], baseline: irg, by_class: true}
methods:
  e-softmax: {method: irg, paerl: true, loss_weights: {w_fg: 1, gamma: 0}}
  e-softmax+clean: {method: focus, loss_weights: {w_fg: 1, gamma: 0}}
studies:
  - <<: *irg
    name: irg-foggy
    recipe: cityscapes-to-foggy
    methods: [irg, focus, e-softmax, e-softmax+clean]
    published: {irg: 37.0, focus: 39.0, e-softmax: 36.7, e-softmax+clean: 37.6}
