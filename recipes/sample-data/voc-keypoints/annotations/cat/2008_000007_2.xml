<annotation>
  <image>2008_000007</image>
  <visible_bounds xmin="65.64" ymin="2.98" width="61.95" height="57.22"/>
  <keypoints>
    <keypoint name="corner_2" visible="1" x="96.92" y="21.21"/>
    <keypoint name="corner_1" visible="1" x="88.76" y="23.19"/>
    <keypoint name="corner_0" visible="1" x="78.61" y="18.96"/>
    <keypoint name="corner_9" visible="1" x="83.11" y="33.08"/>
    <keypoint name="corner_6" visible="1" x="108.83" y="45.67"/>
    <keypoint name="corner_3" visible="1" x="106.81" y="12.67"/>
    <keypoint name="corner_5" visible="1" x="116.07" y="33.38"/>
    <keypoint name="corner_7" visible="1" x="95.05" y="49.07"/>
  </keypoints>
</annotation>
