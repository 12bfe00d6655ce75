<annotation>
  <image>2008_000008</image>
  <visible_bounds xmin="66.86" ymin="1.04" width="60.44" height="56.98"/>
  <keypoints>
    <keypoint name="corner_3" visible="1" x="111.77" y="15.29"/>
    <keypoint name="corner_1" visible="1" x="96.24" y="20.8"/>
    <keypoint name="corner_9" visible="1" x="83.38" y="23.86"/>
    <keypoint name="corner_5" visible="1" x="113.8" y="39.75"/>
    <keypoint name="corner_6" visible="1" x="100.39" y="48.24"/>
    <keypoint name="corner_2" visible="1" x="101.17" y="19.17"/>
    <keypoint name="corner_0" visible="1" x="86.66" y="11.12"/>
    <keypoint name="corner_7" visible="1" x="87.81" y="44.07"/>
    <keypoint name="corner_4" visible="1" x="112.83" y="28.36"/>
  </keypoints>
</annotation>
