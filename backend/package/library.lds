/* The API of include/shoal, which is all in the namespace shoal::v1. */
SHOAL_1 {
  global:
    _ZN5shoal2v1*;
    _ZNK5shoal2v1*;
    _ZT[ISV]N5shoal2v1*;
  local:
    *;
};

/* The rest of the namespace shoal, for Shoal's other libraries. The name changes with any header,
   so the loader refuses to join libraries that disagree about a class's layout. */
SHOAL_PRIVATE_DIGEST {
  global:
    _ZN5shoal[013-9a-z]*;
    _ZN5shoal2[0-9]*;
    _ZNK5shoal[013-9]*;
    _ZNK5shoal2[0-9]*;
    _ZN[OR]5shoal*;
    _ZNK[OR]5shoal*;
    _ZT[HISV]N5shoal[013-9]*;
    _ZT[HISV]N5shoal2[0-9]*;
};
