# The default method on a pretrained DETR, and on a RetinaNet, an FCOS and an RT-DETR trained on KITTI.
needs: drone_ir, dawn_fog, drawings, kitti, kitti_semantics and bdd100k
cost: About two and a half hours on one CPU core.
shared:
  detr: &detr
    weights: facebook/detr-resnet-50
    methods: [auto]
    settings: {imgsz: 384}
    adapt: {steps: 100, batch: 4, keep_candidates: true}
    images: 120
    val_images: 100
    min_objects: 15
  small: &small
    src: kitti
    methods: [auto]
    settings: {imgsz: 512, batch: 4}
    train: {classes: [car, pedestrian, cyclist], steps: 1200, lr: 0.001}
    adapt: {steps: 200, keep_candidates: true}
    images: 100
    val_images: 100
  bdd: &bdd {<<: *small, tgt: bdd100k, val: bdd100k}
  fog: &fog {<<: *small, tgt: kitti, val: kitti_semantics, variant: fog}
  rt-detr: &rt-detr {arch: rt-detr-r18, settings: {batch: 4}, train: {classes: [car, pedestrian, cyclist], steps: 1400, lr: 0.0007}}
studies:
  - {<<: *detr, name: detr-drone, tgt: drone_ir}
  - {<<: *detr, name: detr-dawn, tgt: dawn_fog}
  - {<<: *detr, name: detr-drawings, tgt: drawings, val_images: null, min_objects: 5}
  - {<<: *fog, name: retinanet-r18-fog, arch: retinanet-r18}
  - {<<: *bdd, name: retinanet-r18-bdd100k, arch: retinanet-r18}
  - {<<: *fog, name: fcos-r18-fog, arch: fcos-r18}
  - {<<: *bdd, name: fcos-r18-bdd100k, arch: fcos-r18}
  - {<<: [*rt-detr, *fog], name: rt-detr-r18-fog}
  - {<<: [*rt-detr, *bdd], name: rt-detr-r18-bdd100k}
