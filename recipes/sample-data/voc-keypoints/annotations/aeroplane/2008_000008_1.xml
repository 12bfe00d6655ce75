<annotation>
  <image>2008_000008</image>
  <visible_bounds xmin="0.68" ymin="2.04" width="59.08" height="56.39"/>
  <keypoints>
    <keypoint name="corner_4" visible="1" x="45.22" y="22.76"/>
    <keypoint name="corner_5" visible="1" x="41.42" y="30.54"/>
    <keypoint name="corner_3" visible="1" x="33.88" y="26.98"/>
    <keypoint name="corner_7" visible="1" x="34.18" y="33.83"/>
    <keypoint name="corner_9" visible="1" x="22.73" y="32.0"/>
    <keypoint name="corner_6" visible="1" x="43.17" y="40.3"/>
    <keypoint name="corner_1" visible="1" x="23.41" y="27.5"/>
    <keypoint name="corner_8" visible="1" x="32.01" y="44.86"/>
    <keypoint name="corner_2" visible="1" x="33.37" y="14.96"/>
    <keypoint name="corner_0" visible="1" x="14.0" y="28.95"/>
  </keypoints>
</annotation>
